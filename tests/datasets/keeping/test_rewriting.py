"""Generated bodies, with readers, views, mutation, draws and changed files, act as written."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import stoker
from stoker.datasets.keeping import copies
from tests.datasets.keeping import corpus
from tests.datasets.keeping.comparing import check, from_cell

# `{0}` and `{1}` are any of the variables, and `{n}` is a number that may differ between epochs.
ARRAYS = [
    *("np.load(self.path(i, 'npy'))", "np.load(self.path(i // 2, 'npz'))['y']"),
    *(
        "h5py.File(self.path(i, 'h5'))['scan/x'][{n} % 3]",
        "{0}",
        "{0}[::-1]",
        "{0}.T.T",
        "{0} + {1}",
    ),
    *("{0} * {n}", "-{0}", "{0}.astype(np.float64)", "np.asarray({0})", "{0}.copy('F')"),
    *("np.clip({0}, 0, {n}, {1})", "np.stack([{0}, {1}])[{n} % 2]", "[{0}, {1}][{n} % 2]"),
    *("torch.from_numpy({0}.copy()).numpy()", "{0} - {1}.mean()", "{0} if {n} % 2 else {1}"),
    *("{{'x': {0}}}['x']", "np.where({0} > 0.5, {1}, 0)", "(lambda x: x)({0})", "np.sort({0})"),
]
ARRAY_STATEMENTS = ["{0}[{n}] = {n}", "{0} += {1}", "{0}, {1} = {1}, {0}", "self.log = [{0}]"]
IMAGES = [
    *("Image.open(self.path(i, 'jpg'))", "Image.open(self.path(i, 'png')).convert('RGB')"),
    *("Image.open(self.path(i, 'mask.png'))", "{0}", "{0}.copy()", "ImageOps.mirror({0})"),
    *("{0}.resize((80 + {n}, 90), {n} % 4)", "{0}.crop(({n}, 0, 75, 80))", "F.resize({0}, 96)"),
    *("F.center_crop({0}, 70 + {n})", "F.vflip({0})", "{0}.convert('L')", "{0}.convert('RGB')"),
    *("F.adjust_contrast({0}.convert('RGB'), 0.5 + {n})", "Image.fromarray(np.array({0}))"),
    *("F.to_pil_image(F.to_tensor({0}) * 0.5)", "T.RandomResizedCrop(80)({0})"),
]
IMAGE_STATEMENTS = ["{0}.paste({n}, (0, 0, 9, 9))", "{0}.info['n'] = {n}", "self.log = [{0}.size]"]
EITHER = ["random.random()", "with torch.no_grad(): pass", "if {n} == 2: return {0}"]
NUMBERS = ["1", "i", "self.epoch", "self.epoch // 2", "random.randrange(3)"]


@st.composite
def bodies(draw):
    values, statements = draw(
        st.sampled_from([(ARRAYS, ARRAY_STATEMENTS), (IMAGES, IMAGE_STATEMENTS)])
    )
    names = st.sampled_from("abc")
    lines = [f"{name} = {draw(st.sampled_from(values[:3]))}" for name in "abc"]
    for _ in range(draw(st.integers(1, 8))):
        assignments = [f"{draw(names)} = {value}" for value in values]
        lines.append(draw(st.sampled_from(assignments + statements + EITHER)))
    lines.append(draw(st.sampled_from(["return {0}", "return {0}, {1}", "return a, b, c, a is b"])))
    numbers = st.sampled_from(NUMBERS)
    return [line.format(draw(names), draw(names), n=f"({draw(numbers)})") for line in lines]


@given(bodies(), st.sampled_from([None, "1kB", "200kB"]), st.booleans())
def test_generated_bodies(root, body, memory, drops_sites):
    stoker.configure(memory=memory or "1GB")
    with pytest.MonkeyPatch.context() as patches:
        if drops_sites:
            patches.setattr(copies, "_IDLE_PER_COMPILATION", 8)
            patches.setattr(copies, "_IDLE_TRIAL", 4)
        check(from_cell(body, vars(corpus)), root)
