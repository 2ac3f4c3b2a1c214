import torchvision


def run_reference_nms(boxes, valid_mask, threshold, limit):
    """Compute `erpn_d2.layers.nms` with torchvision, as nested lists."""
    rows = []
    for image_boxes, image_mask in zip(boxes, valid_mask, strict=True):
        indices = image_mask.nonzero().flatten()
        kept = indices[torchvision.ops.nms(image_boxes[indices], -indices.float(), threshold)]
        rows.append((kept.tolist() + [len(image_boxes)] * limit)[:limit])
    return rows
