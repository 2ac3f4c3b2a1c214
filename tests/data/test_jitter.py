import numpy as np
from detectron2.data import transforms as T

from erpn_d2.data.jitter import Jitter


def test_box_follows_its_object_and_the_image_never_grows():
    image = np.zeros((80, 120, 3), np.uint8)
    image[30:50, 40:80] = 200
    np.random.seed(0)
    widths = set()
    for _ in range(20):
        aug_input = T.AugInput(image, boxes=np.array([[40, 30, 80, 50]], np.float32))
        (polygon,) = Jitter()(aug_input).apply_polygons(
            [np.array([[40.0, 30], [80, 30], [80, 50]])]
        )
        np.testing.assert_allclose(polygon[[0, 2]].ravel(), aug_input.boxes[0], atol=1e-3)
        rows, columns = np.nonzero(aug_input.image[..., 0] > 100)
        extent = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        np.testing.assert_allclose(aug_input.boxes[0], extent, atol=1)
        assert aug_input.image.shape[0] <= 80 and aug_input.image.shape[1] <= 120
        widths.add(extent[2] - extent[0])
    assert min(widths) < 36 and max(widths) > 44
