"""The panes that show what a training step saw."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor

from utils.dashboard.panes import Dashboard
from utils.drawing import draw_boxes
from utils.structures import BACKGROUND, Batch, Detections


def show_step(
    dashboard: Dashboard,
    names: Sequence[str],
    batch: Batch,
    detect: Callable[[Tensor], Detections],
    confusion: Mapping[str, Tensor],
) -> None:
    height, width = batch.sizes[0].int().tolist()
    image, real = batch.images[0, :, :height, :width], batch.labels[0] > BACKGROUND
    truth = draw_boxes(image, names, batch.boxes[0, real], batch.labels[0, real] - 1)
    dashboard.picture("ground truth", truth)
    dashboard.picture("prediction", draw_boxes(image, names, *detect(image)))
    dashboard.text("classes", names)
    for stage, counts in confusion.items():
        classes = names if len(counts) == len(names) + 1 else ["object"]
        dashboard.confusion(f"{stage} confusion", counts.cpu().numpy(), ["(background)", *classes])
