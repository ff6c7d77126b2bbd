"""SeaweedFS on loopback, behind a proxy that delays each request. It needs `weed` on the PATH."""

import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from functools import partial

LATENCY = 0.03  # seconds
KEYS = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy", "AWS_REGION": "us-east-1"}
S3, PROXY = 18333, 18400


def store(port):
    from obstore.store import S3Store

    return S3Store("data", endpoint=f"http://127.0.0.1:{port}", client_options={"allow_http": True})


@contextmanager
def serving(state, uploads):
    """Serves the bucket "data", with the files `uploads` by key. It checks signatures."""
    import boto3

    if not shutil.which("weed"):
        raise ModuleNotFoundError("weed")
    os.environ.update(
        KEYS, AWS_ENDPOINT_URL=f"http://127.0.0.1:{PROXY}", AWS_EC2_METADATA_DISABLED="true"
    )
    state.mkdir(exist_ok=True)
    command = ["weed", "server", "-s3", f"-dir={state}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"]
    command += ["-master.telemetry=false", "-volume.max=40", "-master.volumeSizeLimitMB=1000"]
    command += [f"-s3.port={S3}", "-master.port=19433", "-volume.port=18180", "-filer.port=18988"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    servers = [subprocess.Popen(each, **quiet) for each in (command, [sys.executable, __file__])]
    try:
        client = boto3.client("s3", endpoint_url=f"http://127.0.0.1:{S3}")
        for _ in range(120):
            with suppress(Exception):
                client.list_buckets()["Buckets"] or client.create_bucket(Bucket="data")
                client.put_object(Bucket="data", Key="ready", Body=bytes(99_999))
                break
            time.sleep(0.5)
        direct = store(S3)
        there = {meta["path"] for meta in direct.list().collect()}
        with ThreadPoolExecutor(8) as threads:
            # SeaweedFS compresses other types, and then inflates a whole chunk for each request.
            put = partial(
                direct.put, attributes={"Content-Type": "image/jpeg"}, use_multipart=False
            )
            list(threads.map(lambda key: put(key, uploads[key]), uploads.keys() - there))
            # As for local files, the server's page cache is warm.
            list(threads.map(lambda key: sum(map(len, direct.get(key).stream())), uploads))
        yield
    finally:
        for server in servers:
            server.terminate()
        for server in servers:
            server.wait()


def relay(source, target, delay):
    """Moves bytes within the kernel, so that the proxy takes little of the two cores."""
    import fcntl

    into, out_of = reversed(pipe := os.pipe())
    fcntl.fcntl(into, fcntl.F_SETPIPE_SZ, 1 << 18)
    with suppress(OSError):
        while size := os.splice(source.fileno(), into, 1 << 18):
            time.sleep(delay) if delay else None
            while size:
                size -= os.splice(out_of, target.fileno(), size)
        target.shutdown(socket.SHUT_WR)
    list(map(os.close, pipe))


def proxy():
    with socket.create_server(("127.0.0.1", PROXY), backlog=1024) as listener:
        while True:
            client, server = listener.accept()[0], socket.create_connection(("127.0.0.1", S3))
            for source, target, delay in ((client, server, LATENCY), (server, client, 0)):
                source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=relay, args=(source, target, delay), daemon=True).start()


if __name__ == "__main__":
    proxy()
