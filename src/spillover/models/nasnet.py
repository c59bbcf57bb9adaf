"""NASNetMobile (NASNet-A 4 @ 1056), from the cells of timm's NASNetLarge."""

from functools import partial

from timm.layers import ConvNormAct
from timm.models import nasnet
from torch import Tensor, nn

CELLS_PER_STAGE = 4
STEM = 32
WIDTH = 1056 // 24


class NASNetMobile(nn.Module):
    def __init__(self, classes: int) -> None:
        super().__init__()
        norm = partial(nn.BatchNorm2d, eps=1e-3)
        self.conv0 = ConvNormAct(3, STEM, 3, stride=2, padding=0, norm_layer=norm, apply_act=False)
        self.cell_stem_0 = nasnet.CellStem0(STEM, WIDTH // 4, "same")
        self.cell_stem_1 = nasnet.CellStem1(STEM, WIDTH // 2, "same")
        self.cells = nn.ModuleList()
        width, older, newer = WIDTH, WIDTH, 2 * WIDTH
        for reduction in (None, nasnet.ReductionCell0, nasnet.ReductionCell1):
            if reduction is not None:
                width *= 2
                self.cells.append(reduction(older, width, newer, width, "same"))
                older, newer = newer, 4 * width
            self.cells.append(nasnet.FirstCell(older, width // 2, newer, width, "same"))
            older, newer = newer, 6 * width
            for _ in range(CELLS_PER_STAGE - 1):
                self.cells.append(nasnet.NormalCell(older, width, newer, width, "same"))
                older = newer
        self.last_linear = nn.Linear(newer, classes)

    def get_classifier(self) -> nn.Module:
        return self.last_linear

    def forward(self, images: Tensor) -> Tensor:
        stem = self.conv0(images)
        older = self.cell_stem_0(stem)
        newer = self.cell_stem_1(stem, older)
        for cell in self.cells:
            older, newer = newer, cell(newer, older)
        logits: Tensor = self.last_linear(newer.relu().mean((2, 3)))
        return logits
