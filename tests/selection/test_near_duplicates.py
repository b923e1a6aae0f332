import torch
import torch.nn.functional as F

from da_det.selection.near_duplicates import group_by_appearance, group_near_duplicates
from da_det.structures import BoxTable


def make_scene():
    return 255 * F.interpolate(torch.rand(1, 3, 8, 8), (128, 128), mode="bilinear")[0]


def make_blank_image():
    return torch.randint(3, (3, 128, 128), dtype=torch.uint8)


def test_similar_frames_and_blank_images_are_grouped_unless_their_objects_differ():
    scene = make_scene()
    frames = [scene, make_scene(), scene.roll(1, 2), make_blank_image(), scene, make_blank_image()]
    records = [{"image_id": index} for index in range(6)]
    groups = group_by_appearance(records, lambda record: {"image": frames[record["image_id"]]})
    assert groups.tolist() == [0, 1, 0, 3, 0, 3]
    left_edges = {0: 0.1, 1: 0.1, 2: 0.11, 4: 0.7}
    rows = [[index, 0, 0.9, left, 0.1, left + 0.1, 0.2] for index, left in left_edges.items()]
    assert group_near_duplicates(groups, BoxTable.from_rows(rows)).tolist() == [0, 1, 0, 3, 4, 3]
