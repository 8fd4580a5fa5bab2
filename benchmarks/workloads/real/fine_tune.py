import glob

import numpy as np
import torch
from PIL import Image
from torch import nn

import stepwell as sw


class Images(torch.utils.data.Dataset):
    def __init__(self):
        self.paths = sorted(glob.glob("data/*.png"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        pixels = torch.tensor(np.asarray(Image.open(self.paths[index]))).permute(2, 0, 1) / 255
        return pixels, int(pixels[0].mean() > pixels[1].mean())


@sw.step
def train():
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 32, 3), nn.AdaptiveAvgPool2d(1)
    network = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 2))
    optimizer = torch.optim.Adam(network.parameters())
    for _ in range(3):
        for pixels, labels in torch.utils.data.DataLoader(Images(), 64, num_workers=2):
            optimizer.zero_grad()
            nn.functional.cross_entropy(network(pixels), labels).backward()
            optimizer.step()
    return network


@sw.step
def count(network):
    return sum(int((each > 0).sum()) for each in network.parameters()) + 0


@sw.pipeline
def main():
    return count(train())
