"""Classify a picture with ResNet-18: python examples/resnet18.py photo.jpg"""

import argparse
import sys

import numpy as np
from pretrained import check_config, model_config, model_weights

from uop_tensor import Tensor, nn, no_grad

NAME = "timm/resnet18.a1_in1k"
LABELS = "microsoft/resnet-50"  # its config.json names ImageNet's classes; timm's does not


def conv(c_in, c_out, k, stride=1):
    return nn.Conv2d(c_in, c_out, k, padding=k // 2, stride=stride, bias=False)


class Block:
    def __init__(self, c_in, c_out):
        stride = c_out // c_in  # where the channels double, the picture is halved
        self.conv1, self.bn1 = conv(c_in, c_out, 3, stride), nn.BatchNorm2d(c_out)
        self.conv2, self.bn2 = conv(c_out, c_out, 3), nn.BatchNorm2d(c_out)
        shortcut = [conv(c_in, c_out, 1, stride), nn.BatchNorm2d(c_out)] if stride > 1 else []
        self.downsample = nn.Sequential(*shortcut)

    def __call__(self, x):
        y = self.bn1(self.conv1(x)).relu()
        return (self.bn2(self.conv2(y)) + self.downsample(x)).relu()


class ResNet18:
    """The attributes are named as the file's tensors are, so one call loads it whole."""

    def __init__(self, name=NAME):
        config = model_config(name)
        check_config(config, architecture=["resnet18"], global_pool=["avg"], model_args=[{}])
        weights = model_weights(name)
        self.conv1, self.bn1 = conv(3, 64, 7, stride=2), nn.BatchNorm2d(64)
        self.layer1, self.layer2, self.layer3, self.layer4 = (
            nn.Sequential(Block(c_in, c_out), Block(c_out, c_out))
            for c_in, c_out in [(64, 64), (64, 128), (128, 256), (256, 512)]
        )
        self.fc = nn.Linear(512, len(weights["fc.bias"]))
        nn.load_torch_state_dict(self, weights)

    def __call__(self, x):
        x = self.bn1(self.conv1(x)).relu().max_pool2d(3, stride=2, padding=1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean((2, 3)))


def prepare(path, config):
    """The middle square of a picture, scaled and normalised as in training: (1, 3, side, side)."""
    from PIL import Image, ImageOps

    check_config(config, interpolation=["bicubic", "bilinear"], crop_mode=["center"])
    resampling = Image.Resampling[config.get("interpolation", "bicubic").upper()]
    side = config["input_size"][1]
    with Image.open(path) as file:
        picture = ImageOps.exif_transpose(file).convert("RGB")
    outer = int(side / config["crop_pct"])
    margin = (outer - side) // 2
    square = np.asarray(ImageOps.fit(picture, (outer, outer), resampling))
    pixels = square[margin : margin + side, margin : margin + side] / 255
    return Tensor(((pixels - config["mean"]) / config["std"]).transpose(2, 0, 1)[None])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image")
    parser.add_argument("--model", default=NAME, help="a name on the hub, or a folder")
    parser.add_argument(
        "--labels", help=f"a model whose config.json names the classes (by default, {LABELS})"
    )
    args = parser.parse_args()
    try:
        x = prepare(args.image, model_config(args.model)["pretrained_cfg"])
    except OSError as error:
        sys.exit(f"error: {error}")
    labels = args.labels or (LABELS if args.model == NAME else args.model)
    names = model_config(labels).get("id2label", {})
    with no_grad():
        chances = ResNet18(args.model)(x)[0].softmax().numpy()
    for i in np.argsort(-chances)[:5]:
        print(f"{chances[i]:6.1%}  {i:3}  {names.get(str(i), '')}")


if __name__ == "__main__":
    main()
