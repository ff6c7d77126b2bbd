"""Trains a tiny detector from a zipped COCO folder, which is never extracted.

Without arguments it draws a dataset of coloured rectangles first.
"""

import argparse
import io
import json
import tempfile
import zipfile

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn
from torchvision.ops import box_iou
from torchvision.transforms import v2

import stoker

SIDE, CELL = 64, 8
COLOURS = {1: "red", 2: "lime", 3: "blue"}


def draw_dataset(path, count=512):
    rng, images, objects = np.random.default_rng(0), [], []
    with zipfile.ZipFile(path, "w") as archive:
        for number in range(count):
            width, height = rng.integers(80, 120, 2).tolist()
            image = Image.fromarray(rng.integers(90, 160, (height, width, 3), np.uint8))
            for label in (rng.permutation(3)[: rng.integers(3)] + 1).tolist():
                w, h = rng.integers(20, 40, 2).tolist()
                x, y = rng.integers(0, (width - w, height - h)).tolist()
                ImageDraw.Draw(image).rectangle((x, y, x + w - 1, y + h - 1), COLOURS[label])
                objects.append({"image_id": number, "bbox": [x, y, w, h], "category_id": label})
            image.save(jpeg := io.BytesIO(), "JPEG")
            archive.writestr(f"images/{number}.jpg", jpeg.getvalue())
            images.append({"id": number, "file_name": f"{number}.jpg"})
        categories = [{"id": label, "name": name} for label, name in COLOURS.items()]
        document = {"images": images, "annotations": objects, "categories": categories}
        archive.writestr("instances.json", json.dumps(document))


def loaders(annotations, root):
    coco = stoker.open(annotations, format="coco", root=root)
    last = [v2.Resize((SIDE, SIDE)), v2.SanitizeBoundingBoxes(), v2.ToImage()]
    last.append(v2.ToDtype(torch.float32, scale=True))
    zoom = v2.RandomZoomOut(fill=125, side_range=(1, 1.5))
    augment = [zoom, v2.RandomIoUCrop(min_scale=0.7), v2.RandomHorizontalFlip()]
    train, val = (
        part.transform("image", v2.Compose(steps), boxes="boxes", labels="labels")
        for part, steps in zip(coco.split([0.8, 0.2]), (augment + last, last), strict=True)
    )
    return stoker.DataLoader(train, 16, shuffle=True), stoker.DataLoader(val, 64)


class Detector(nn.Module):
    """Each cell of a grid gives the box that covers its centre, and that box's class."""

    def __init__(self, classes):
        super().__init__()
        layers = []
        for channels, stride in ((16, 2), (32, 2), (48, 2), (48, 1), (48, 1)):
            layers += [nn.LazyConv2d(channels, 3, stride, 1), nn.BatchNorm2d(channels), nn.ReLU()]
        self.layers = nn.Sequential(*layers, nn.LazyConv2d(4 + classes, 1))
        steps = torch.arange(CELL / 2, SIDE, CELL)
        self.centres = torch.cartesian_prod(steps, steps).flip(1)  # x and y

    def forward(self, images):
        """Return each cell's box, and its scores for the classes and, last, for no object."""
        out = self.layers(images).flatten(2).transpose(1, 2)
        reach = out[..., :4] * CELL
        corners = self.centres - reach[..., :2], self.centres + reach[..., 2:]
        return torch.cat(corners, -1), out[..., 4:]

    def loss(self, batch):
        boxes, scores = self(batch["image"])
        nothing = scores.shape[-1] - 1
        true_boxes, true_labels = torch.zeros_like(boxes), torch.full(scores.shape[:2], nothing)
        for row, objects in enumerate(zip(batch["boxes"], batch["labels"], strict=True)):
            for box, label in zip(*objects, strict=True):
                inside = ((box[:2] < self.centres) & (self.centres < box[2:])).all(1)
                true_boxes[row, inside], true_labels[row, inside] = box, label
        errors = (boxes - true_boxes)[true_labels != nothing].abs() / CELL
        return nn.functional.cross_entropy(scores.mT, true_labels) + errors.sum() / (
            errors.numel() + 1
        )


@torch.no_grad()
def recall(model, loader):
    """The share of objects that the best cell for their class finds, with an IoU over a half."""
    model.eval()
    found = []
    for batch in loader:
        for boxes, scores, *truth in zip(
            *model(batch["image"]), batch["boxes"], batch["labels"], strict=True
        ):
            best = boxes[scores.softmax(1).argmax(0)[truth[1]]]
            found += (box_iou(best, truth[0]).diagonal() > 0.5).tolist()
    return np.mean(found)


def fit(annotations, root, epochs):
    train, val = loaders(annotations, root)
    model = Detector(len(train.dataset.fields["labels"].names) + 1)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for epoch in range(epochs):
        model.train()
        for batch in train:
            optimizer.zero_grad()
            model.loss(batch).backward()
            optimizer.step()
        print(f"epoch {epoch}: finds {(found := recall(model, val)):.0%} of the objects")
    return found


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--annotations", help="such as annotations.zip/annotations/instances.json")
    parser.add_argument("--root", help="the images' folder, such as val2017.zip/val2017")
    parser.add_argument("--epochs", type=int, default=6)
    options = parser.parse_args(arguments)
    torch.manual_seed(0)
    if options.annotations:
        return fit(options.annotations, options.root, options.epochs)
    with tempfile.TemporaryDirectory() as folder:
        draw_dataset(path := f"{folder}/shapes.zip")
        return fit(f"{path}/instances.json", f"{path}/images", options.epochs)


if __name__ == "__main__":
    main()
