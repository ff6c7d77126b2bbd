"""A bucket on loopback in which any number of keys have the same bytes, and so take no disk."""

from bisect import bisect_left
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from multiprocessing import get_context
from urllib.parse import parse_qsl, urlsplit

PAGE = 1000  # keys in one page of a listing


class Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def log_message(self, *_):
        pass

    def do_GET(self):
        query, data = dict(parse_qsl(urlsplit(self.path).query)), self.server.data
        if "list-type" in query:
            return self.reply(200, self.listing(query).encode(), {})
        headers = {"ETag": '"1"', "Last-Modified": "Wed, 01 Jan 2020 00:00:00 GMT"}
        if not (span := self.headers["Range"]):
            return self.reply(200, data, headers)
        first, last = map(int, span.removeprefix("bytes=").split("-"))
        headers["Content-Range"] = f"bytes {first}-{last}/{len(data)}"
        return self.reply(206, data[first : last + 1], headers)

    def listing(self, query):
        keys, prefix = self.server.keys, query.get("prefix", "")
        start = int(query.get("continuation-token") or bisect_left(keys, prefix))
        stop = min(start + PAGE, end := bisect_left(keys, prefix + "~"))
        body = "".join(
            f"<CommonPrefixes><Prefix>{key.rpartition('/')[0]}/</Prefix></CommonPrefixes>"
            if "/" in key[len(prefix) :]
            else f"<Contents><Key>{key}</Key><Size>{len(self.server.data)}</Size><ETag>1</ETag>"
            "<LastModified>2020-01-01T00:00:00Z</LastModified></Contents>"
            for key in keys[start:stop]
        )
        body += f"<NextContinuationToken>{stop}</NextContinuationToken>" * (stop < end)
        return f"<ListBucketResult>{body}</ListBucketResult>"

    def reply(self, code, body, headers):
        self.send_response(code)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)


class Server(ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, *_):  # clients hang up on what they no longer want
        pass


@contextmanager
def serving(keys, data):
    """Yields the `storage_options`. A key has at most one slash."""
    with Server(("127.0.0.1", 0), Handler) as server:
        server.keys, server.data = sorted(keys), data
        (process := get_context("fork").Process(target=server.serve_forever)).start()
        try:
            endpoint = f"http://127.0.0.1:{server.server_port}"
            yield {"endpoint_url": endpoint, "key": "dummy", "secret": "dummy"}
        finally:
            process.kill()
            process.join()
