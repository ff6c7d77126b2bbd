"""The classic tutorial, on CIFAR-10 or MNIST. Only the import of DataLoader is not PyTorch's."""

import argparse
import copy

import torch
from torch import nn
from torch.utils.data import Subset
from torchvision import datasets, transforms

from stoker import DataLoader


def loaders(name, root, batch_size, kind=DataLoader):
    source, side = (datasets.MNIST, 28) if name == "mnist" else (datasets.CIFAR10, 32)
    plain = [transforms.ToTensor(), transforms.Normalize([0.5], [0.25])]
    augment = [transforms.RandomCrop(side, padding=2), transforms.TrivialAugmentWide()]
    if name == "cifar10":
        augment.append(transforms.RandomHorizontalFlip())
    erase = transforms.RandomErasing(0.25)
    train = source(root, transform=transforms.Compose([*augment, *plain, erase]), download=True)
    val = source(root, transform=transforms.Compose(plain))
    test = source(root, train=False, transform=transforms.Compose(plain))
    order = torch.randperm(len(train)).tolist()
    cut = len(order) // 10
    return (
        kind(Subset(train, order[cut:]), batch_size, shuffle=True, drop_last=True),
        kind(Subset(val, order[:cut]), batch_size),
        kind(test, batch_size),
    )


def network():
    return nn.Sequential(
        nn.LazyConv2d(16, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.LazyLinear(10),
    )


@torch.no_grad()
def accuracy(model, loader, device):
    model.eval()
    right = sum((model(x.to(device)).argmax(1).cpu() == y).sum().item() for x, y in loader)
    return right / len(loader.dataset)


def fit(train, val, test, epochs, patience=3, log=print):
    """Stops when validation has not improved for `patience` epochs, and tests the best model."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = network().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    best, best_epoch, best_weights = -1.0, 0, None
    for epoch in range(epochs):
        model.train()
        for x, y in train:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(x.to(device)), y.to(device)).backward()
            optimizer.step()
        score = accuracy(model, val, device)
        log(f"epoch {epoch}: validation accuracy {score:.1%}")
        if score > best:
            best, best_epoch = score, epoch
            best_weights = copy.deepcopy(model.state_dict())
        elif epoch - best_epoch >= patience:
            break
    model.load_state_dict(best_weights)
    return accuracy(model, test, device)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dataset", choices=["cifar10", "mnist"], default="cifar10")
    parser.add_argument("--root", default="data", help="where the dataset is, or is downloaded to")
    parser.add_argument("--epochs", type=int, default=30)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    torch.manual_seed(options.seed)
    train, val, test = loaders(options.dataset, options.root, options.batch_size)
    print(f"test accuracy {fit(train, val, test, options.epochs):.1%}")
    print(train.stats())


if __name__ == "__main__":
    main()
