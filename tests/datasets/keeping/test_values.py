"""Bodies that look closely at a value, its aliases or its life, and find PyTorch's."""

import contextlib
import os
import sys
import types

import pytest
import transformers
from PIL import ImageFile

from tests.datasets.keeping import corpus
from tests.datasets.keeping.comparing import check, from_cell

PHOTO, NUMBERS = "x = cv2.imread(self.path(i, 'jpg'))", "x = np.load(self.path(i, 'npz'))['x']"
OPENED = "image = Image.open(self.path(i, 'jpg'))"
BODIES = {
    "a dict's operator": [
        PHOTO,
        "({'i': i} | {'x': x})['x'][: random.randrange(50)] = 0",
        "return x",
    ],
    "a repeated list": [PHOTO, "views = 2 * [x]", "x[: random.randrange(50)] = 0", "return views"],
    "a joined list": [PHOTO, "(self.log + [x])[-1] //= random.randint(1, 3)", "return x"],
    "a dict that holds itself": [PHOTO, "s = {'x': x}", "s['s'] = s", "return ({} | s)['x']"],
    "a pattern": [
        *(NUMBERS, "kinds, kind = types.SimpleNamespace(A=0), int", "match i % 2:"),
        *("    case kinds.A: return x", "    case kind(): return -x"),
    ],
    "a reused temporary": [
        NUMBERS,
        "x = np.tile(x, (4, 5))",
        "return (y := x.T * 2 + x), y.sum(0)",
    ],
    "one of real arrays": [NUMBERS, "z = np.sort(np.tile(x, (4, 5)))", "return z.T * 2 + z"],
    "resized tensors": [
        *(NUMBERS, "m = torch.ones(64)", "t = torch.tensor(x) * m"),
        "return t.resize_(99, 64).zero_(), m.resize_(70).zero_()",
    ],
    "a resized array": [
        NUMBERS,
        "x = x.copy()",
        "y = x[:2].sum()",
        "x.resize(9999)",
        "return x, y",
    ],
    "a file that closes itself": [
        *("f = h5py.File(self.path(i, 'h5'))", "x, names = f['scan/x'][0], list(f)", "del f"),
        "if self.epoch == 3: h5py.File(self.path(i, 'h5'), 'a').close()",
        "return x, names",
    ],
    "a handle of a rewritten file": [
        *(OPENED, "rgb = image.convert('RGB')"),
        *("if self.epoch == 2: rgb.save(self.path(i, 'jpg'))", "return rgb, image.info"),
    ],
    "the source of a kept value": [
        *(PHOTO, "y = cv2.resize(x, (70, 70))"),
        *("if self.epoch == 3: os.remove(self.path(i, 'jpg')); return x", "return y"),
    ],
    "another folder": [
        *("with contextlib.chdir(self.root):", "    image = Image.open(f'{i}.jpg')"),
        *("    pixels = np.array(image)", "return pixels, image.info"),
    ],
    "inference mode": [
        *(OPENED, "with torch.inference_mode(): t = F.to_tensor(image)", "return t.is_inference()")
    ],
    "a file's position": [
        "with open(self.path(i, 'jpg'), 'rb') as file:",
        "    return np.array(Image.open(file).convert('L')).mean(0), file.tell()",
    ],
    "the first of two arrays in a file": [
        "with open(self.path(i, 'two'), 'rb') as file:",
        *("    x = np.load(file)", "    y = np.log(x)", "    x[0] = 1"),
        "    return x, y, np.load(file)",
    ],
    "a part of a file's bytes": [
        "with open(self.path(i, 'npy'), 'rb') as file:",
        "    head = file.read(9000)",
        "    y = np.frombuffer(head[128:], np.float32).clip(0, 0.5)",
        "    return y, len(head), head if self.epoch > 1 else 0, file.read(i * self.epoch)",
    ],
    "a read after one at a random place": [
        "with open(self.path(i, 'two'), 'rb') as file:",
        "    a = np.fromfile(file, np.uint8, count=9000, offset=random.randrange(9000))",
        "    return a, np.fromfile(file, np.uint8, count=9000)",
    ],
    "a file by keyword": [
        "with open(self.path(i, 'json')) as file:",
        "    return json.load(fp=file), file.mode",
    ],
    "a slice whose bounds change": [
        *(PHOTO, "box = torch.tensor([10, 80])", "x = x[box[0] : box[1]]", "box -= 10"),
        "return x, box",
    ],
    "a part that another part holds": [
        "x, more = torch.load(self.path(i, 'pair.pt'))",
        *("more['first'] += random.random()", "return x"),
    ],
    "a switch of Pillow's": [
        *("ImageFile.LOAD_TRUNCATED_IMAGES = True", "image = Image.open(self.path(i, 'cut.jpg'))"),
        *("x = np.array(image)", "ImageFile.LOAD_TRUNCATED_IMAGES = False", "return x, image.info"),
    ],
    "info that loading adds": ["return T.RandomRotation(9)(Image.open(self.path(i, 'webp')))"],
    "a grey image's hue": ["return F.adjust_hue(Image.open(self.path(i, 'png')), 0.1)"],
    "a TIFF that loading turns": [
        "image = Image.open(self.path(i, 'turned.tif'))",
        "return np.array(image), image.size",
    ],
    "one that its XMP turns": [
        *("image = Image.open(self.path(i, 'xmp.tif'))", "return np.array(image), image.size")
    ],
    "an image that is loaded in some epochs": [
        "image = Image.open(self.path(i, 'webp'))",
        *("if (i + self.epoch) % 2: np.array(image)", "return image.rotate(10)"),
    ],
    "a temporary that owns no memory": [
        *("both = np.load(self.path(i, 'large.npz'))", "return both['f'] * both['c']")
    ],
    "a broadcast argument": [NUMBERS, "return x * np.broadcast_to(np.arange(64.0), (2, 1, 64))"],
    "a twin of a dtype": [NUMBERS, "return x.astype(np.longlong).sum(0).dtype.char"],
    "recorded warnings": [
        *(NUMBERS, "with warnings.catch_warnings(record=True, action='default') as found:"),
        *("    np.log(x - 1)", "return len(found)"),
    ],
    "a helper that removes a file in the last epoch": [
        *(OPENED, "rgb = image.convert('RGB')", "remove_late(self, i)", "return rgb, image.info")
    ],
    "the line of a call in a chain": [
        *(NUMBERS, "try: (x", "    .astype('f8')", "    .reshape(7, 7))"),
        "except ValueError as error: return error.__traceback__.tb_lineno",
    ],
    "a manager with class methods": [NUMBERS, "with Quiet(): return x"],
    "an encoding that changes in a loop over it": [
        *("tokens, found = self.tokenizer(f'a cat row {i}'), {}", "for k, v in tokens.items():"),
        *("    tokens['attention_mask'], found[k] = [0], v", "return found"),
    ],
    "a read-only image": [OPENED, "return F.pad(image.convert('L'), 2, padding_mode='reflect')"],
    "bits": [OPENED, "return ImageOps.expand(image.convert('1'), 2, 1).getpixel((0, 0))"],
    "a read-only array": [
        *(OPENED, "x = np.asarray(image)"),
        *("with contextlib.suppress(ValueError): x.setflags(write=True)", "return x"),
    ],
    "a tokenizer that is set twice": [
        "self.tokenizer.padding_side = 'left'",
        "tokens = self.tokenizer(f'a cat row {i}', padding='max_length', max_length=9)",
        *(
            "self.tokenizer.padding_side = 'right'",
            "return tokens['input_ids'], tokens.attention_mask",
        ),
    ],
    "a special token that is set twice": [
        "self.tokenizer.pad_token = '[PAD]'",
        "tokens = self.tokenizer(f'a cat row {i}', padding='max_length', max_length=9)",
        *("self.tokenizer.pad_token = '[UNK]'", "return tokens['input_ids'], tokens.input_ids"),
    ],
    "a setting that replaces a part of the backend": [
        "if not hasattr(self, 'llama'): self.llama = llama(self.root)",
        *("self.llama.add_eos_token = False", "tokens = self.llama(f'a cat row {i}')"),
        *("self.llama.add_eos_token = True", "return tokens['input_ids'], tokens.attention_mask"),
    ],
    "a tokenizer's backend": [
        "self.tokenizer.backend_tokenizer.no_truncation()",
        "ids = self.tokenizer(f'a cat row {i}', truncation=True, max_length=2)['input_ids']",
        "return ids, self.tokenizer.backend_tokenizer.encode('a cat sat on').ids",
    ],
    "rows of an encoding": ["return len(self.tokenizer(['a cat', f'row {i}', 'sat'])[0:2])"],
}
FAILING = {
    "TypeError": [NUMBERS, "return torch.tensor([i] * 400, torch.float32)"],
    "AttributeError": [NUMBERS, "return x.no_such(self.log.append(i))"],
    "RuntimeError": [OPENED, "return F.normalize(F.to_tensor(image.convert('L')), MEAN, STD)"],
}


def llama(root):
    return transformers.LlamaTokenizerFast(tokenizer_file=str(root / "tokenizer.json"))


def remove_late(dataset, row):
    if dataset.epoch == 3:
        os.remove(dataset.path(row, "jpg"))


class Quiet:
    __enter__ = __exit__ = classmethod(lambda *_: None)


def depth_of(image, left):
    return left and 1 + depth_of(image, left - 1)


def class_of(body):
    names = vars(corpus) | {"Files": corpus.Texts, "contextlib": contextlib, "types": types}
    names |= {x.__name__: x for x in (llama, remove_late, Quiet, depth_of)} | {
        "ImageFile": ImageFile
    }
    kind = from_cell(body, names)
    kind.writes = any(word in " ".join(body) for word in ("save", "remove", "'a')"))
    return kind


@pytest.mark.parametrize("name", BODIES)
def test_bodies(root, name):
    assert all("Error" not in repr(batch) for batch in check(class_of(BODIES[name]), root)[0])


@pytest.mark.parametrize("error", FAILING)
def test_bodies_that_raise(root, error):
    assert all(error in repr(batch) for batch in check(class_of(FAILING[error]), root)[0])


def test_a_chain_goes_on_after_its_relative_path_has_lost_its_meaning(root, monkeypatch):
    monkeypatch.undo()  # so that only the last value is kept
    body = ["with contextlib.chdir(self.root): x = np.load(f'{i}.npy')", "x = x - x.mean()"]
    check(class_of([*body, "x = x * 2", "return x"]), root)


@pytest.mark.alone
def test_a_deep_recursion_does_not_overflow_the_stack(root):
    sys.setrecursionlimit(10**6)
    check(class_of([PHOTO, "return depth_of(x, 50_000)"]), root)


class WrittenThroughAMap(corpus.Files):
    writes = True

    def __init__(self, root):
        super().__init__(root)
        self.map = corpus.np.load(self.path(5, "npy"), mmap_mode="r+")
        self.between_epochs()

    def __getitem__(self, i):
        return corpus.np.load(self.path(i, "npy")).clip(0, 100)

    def between_epochs(self):
        self.map[0, 0] += 1
        corpus.rest()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a process's maps")
def test_a_file_that_is_mapped_for_writing_is_read_each_time(root):
    check(WrittenThroughAMap, root)
