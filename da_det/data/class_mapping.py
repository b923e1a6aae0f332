"""Renaming, merging and renumbering the classes of labelled datasets."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from da_det.data.reading.class_names import normalize_class_name
from da_det.data.reading.records import Dataset, Record
from da_det.errors import SetupError

IGNORE = "<ignore>"
"""The new name in `DA.CLASS_MAP` that turns the boxes of a class into ignore regions."""


def index_class_names(class_names: Sequence[str]) -> dict[str, int]:
    """Return the class id of each name in `class_names`.

    A repeated name gets its last id, because Roboflow lists a placeholder category first that can
    have the name of a real class.
    """
    return {name: class_id for class_id, name in enumerate(class_names)}


def map_classes(dataset: Dataset, class_map: Sequence[Sequence[str]]) -> Dataset:
    """Return `dataset` with its classes renamed, merged, dropped or ignored.

    Args:
        dataset: a labelled dataset. It is not modified.
        class_map: pairs of an old and a new class name, as in `DA.CLASS_MAP`.
    """
    if not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in class_map):
        raise SetupError(f"DA.CLASS_MAP is {class_map}. Give pairs, such as [['Van', 'car']].")
    new_names = {
        normalize_class_name(str(old_name)): normalize_class_name(str(new_name))
        for old_name, new_name in class_map
    }
    ignored_names = {name for name, new_name in new_names.items() if new_name == IGNORE}
    if ignored_names:
        dataset = replace(dataset, records=_mark_ignore_regions(dataset, ignored_names))
        new_names |= dict.fromkeys(ignored_names, "")
    if not new_names.keys() & dataset.classes:
        return dataset

    class_names: list[str] = []
    new_ids: dict[int, int | None] = {}
    for old_id, old_name in enumerate(dataset.classes):
        name = new_names.get(old_name, old_name)
        if not name:
            new_ids[old_id] = None
            continue
        is_merged = name in class_names and name in new_names.values()
        if not is_merged:
            class_names.append(name)
        new_ids[old_id] = index_class_names(class_names)[name]
    records = _replace_class_ids(dataset.records, new_ids)
    return replace(dataset, records=records, classes=class_names)


def merge_class_names(datasets: Sequence[Dataset]) -> list[str]:
    """Return the class names of the first of `datasets`, followed by those that the others add."""
    class_names = list(datasets[0].classes)
    for dataset in datasets[1:]:
        class_names += [name for name in dict.fromkeys(dataset.classes) if name not in class_names]
    return class_names


def renumber_classes(dataset: Dataset, class_names: list[str], dataset_name: str) -> list[Record]:
    """Return copies of the records of `dataset` whose class ids index `class_names`.

    Args:
        dataset: a labelled dataset. If it has no class names, its ids are kept.
        class_names: the class names of the model, in its order.
        dataset_name: the path or registered name, for error messages.
    """
    dataset_classes = dataset.classes or class_names
    used_ids = {box["category_id"] for box in dataset.get_annotations()}
    invalid_ids = used_ids - set(range(len(dataset_classes)))
    if invalid_ids:
        raise SetupError(
            f"{dataset_name} has the category_id {min(invalid_ids)}, but {len(dataset_classes)} "
            f"classes. Number them from 0 to {len(dataset_classes) - 1}."
        )
    unknown_names = sorted({dataset_classes[index] for index in used_ids} - set(class_names))
    if unknown_names:
        raise SetupError(
            f"{dataset_name} has boxes of {', '.join(map(repr, unknown_names))}, which the model "
            f"lacks. Its classes are {', '.join(map(repr, class_names))}. Rename or drop them by "
            "DA.CLASS_MAP."
        )
    if dataset_classes == class_names:
        new_ids = {class_id: class_id for class_id in used_ids}
    else:
        model_ids = index_class_names(class_names)
        new_ids = {class_id: model_ids[dataset_classes[class_id]] for class_id in used_ids}
    return _replace_class_ids(dataset.records, new_ids)


def _mark_ignore_regions(dataset: Dataset, ignored_names: set[str]) -> list[Record]:
    """Return copies of the records whose "non_objects" are the boxes named in `ignored_names`."""
    ignored_ids = {index for index, name in enumerate(dataset.classes) if name in ignored_names}
    # An annotation has a class id, and an entry of "non_objects" has a name.
    ignored_categories = ignored_names | ignored_ids
    records = []
    for record in dataset.records:
        boxes = [*record["annotations"], *record.get("non_objects", ())]
        regions = [
            box | {"category_id": IGNORE, "is_group": False}
            for box in boxes
            if box["category_id"] in ignored_categories
        ]
        records.append(record | {"non_objects": regions})
    return records


def _replace_class_ids(records: list[Record], new_ids: Mapping[int, int | None]) -> list[Record]:
    """Return copies of `records` with `new_ids`, without the boxes whose new id is None."""
    new_records = []
    for record in records:
        annotations = []
        for box in record["annotations"]:
            class_id = new_ids.get(box["category_id"], -1)
            if class_id is box["category_id"]:
                annotations.append(box)  # not copied, since a large dataset has millions
            elif class_id is not None:
                annotations.append(box | {"category_id": class_id})
        new_records.append(record | {"annotations": annotations})
    return new_records
