"""Albumentations' side of `augmentation.py`: images a second, for the images in a `.npy` file.

python albumentations_pipeline.py IMAGES SECONDS
"""

import statistics
import sys
import time

import albumentations as A
import numpy as np

images, seconds = np.load(sys.argv[1]), float(sys.argv[2])
# One Affine turns and shifts, so that it too samples each image only once.
pipeline = A.Compose(
    [
        A.HorizontalFlip(p=0.5),
        A.Affine(rotate=(-15, 15), translate_percent=(-0.1, 0.1), p=1),
        A.HueSaturationValue(hue_shift_limit=0, sat_shift_limit=50, val_shift_limit=0, p=1),
    ],
    seed=0,
)
marks = [time.perf_counter()]
while marks[-1] - marks[0] < seconds:
    np.stack([pipeline(image=image)["image"] for image in images])
    marks.append(time.perf_counter())
print(len(images) / statistics.median(np.diff(marks)))
