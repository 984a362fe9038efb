"""A small U-Net finds the membranes between cells, trained on random patches of three laboratories' images.

python examples/segment_membranes.py                 # on cells that it draws
python examples/segment_membranes.py --data FOLDER   # data/membrane/train, from github.com/zhixuhao/unet
"""

import argparse
import sys

import numpy as np
import torch
from torch import nn

import fedloom as fl
from fedloom.augment import Brightness, Flip, Patch


def made_up_cells(count=30, side=96):
    rng = np.random.default_rng(0)
    centres = rng.uniform(0, side, (count, 1, 1, 12, 2))
    distances = np.sort(np.linalg.norm(np.indices((side, side)).T[:, :, None] - centres, axis=-1))
    walls = distances[..., 1] - distances[..., 0] < 3
    x = (160 - 80 * walls + rng.normal(0, 40, walls.shape)).clip(0, 255).astype(np.uint8)
    return fl.from_arrays({"x": x[..., None], "y": walls.astype(np.uint8)}, fl.partition.Contiguous(3))


def block(inputs, outputs):
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, padding=1),
        nn.ReLU(),
        nn.Conv2d(outputs, outputs, 3, padding=1),
        nn.ReLU(),
    )


class UNet(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.down = nn.ModuleList([block(1, width), block(width, 2 * width), block(2 * width, 4 * width)])
        self.up = nn.ModuleList([block(6 * width, 2 * width), block(3 * width, width)])
        self.last = nn.Conv2d(width, 2, 1)

    def forward(self, images):
        skips = [self.down[0](images.permute(0, 3, 1, 2) / 64 - 2)]
        for stage in self.down[1:]:
            skips.append(stage(nn.functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for stage in self.up:
            x = stage(torch.cat([nn.functional.interpolate(x, skips[-1].shape[2:]), skips.pop()], 1))
        return self.last(x)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", help="a folder of grey images beside one of masks, black at the membranes")
    parser.add_argument("--rounds", type=int, default=60, help="default: %(default)s")
    parser.add_argument("--out", help="a folder for the run, to go on from after a stop")
    parser.add_argument("--picture", help="a PNG file for a test image, its mask and the prediction")
    arguments = parser.parse_args()

    labs = made_up_cells()
    if arguments.data:
        names = {255: "cell", 0: "membrane"}
        labs = fl.from_mask_folder(arguments.data, fl.partition.Contiguous(3), classes=names).cache()
    # The images are slices of one block, so neighbours are alike. Each laboratory's last ones are held out.
    train, test = labs.split_examples(0.2, order="time", gap=1)
    model = fl.Model(UNet, "cross_entropy", ["dice", "iou"], masks=["y"])
    augment = [Patch(64), Flip(), Flip("vertical"), Brightness(0.8, 1.2)]
    sim = fl.Simulation(
        model, train, fl.algorithms.fedavg(fl.optim.Adam(0.002)), batch_size=7, steps=10, augment=augment
    )
    run = sim.run(arguments.rounds, out=arguments.out)
    scores = sim.evaluate(run.state, test)
    print(f"On {scores['examples']} whole test images: IoU {scores['iou']:.3f}, Dice {scores['dice']:.3f}")
    if arguments.picture:
        from PIL import Image

        rows = test.pooled()
        found = sim.predict(run.state, rows["x"][:1])[0].argmax(0)
        panels = [rows["x"][0, ..., 0], 255 * rows["y"][0], 255 * found]
        Image.fromarray(np.hstack(panels).astype(np.uint8)).save(arguments.picture)


if __name__ == "__main__":
    try:
        main()
    except fl.FedloomError as error:
        sys.exit(str(error))
