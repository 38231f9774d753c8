"""What YOLO, Pascal VOC and VisDrone share: a label file for each image, with the same stem."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from readers.checks import reading
from readers.coco import attach
from readers.coco_file import Image, gather, read_coco
from readers.declarations import Declaration, Splits, key_of
from readers.finder import Key, Parts
from readers.frames import MAX_BOXES, Annotations
from readers.layout import IMAGE_SUFFIXES, Tree
from readers.words import FILLER_WORDS, differ_in_number, split_of, view_of
from runtime.cli import Problem, first_few

ReadLabel = Callable[[Parts, Declaration | None], Image]  # a file, and what declared its split


def read_label_files(
    tree: Tree,
    files: Sequence[Parts],
    read_label: ReadLabel,
    declarations: Sequence[Declaration] = (),
    backgrounds: bool = False,
) -> list[Annotations]:
    """Each split's frames. With `backgrounds`, an image with no label file has no boxes, unless
    most of its folder is like that: then nobody has labelled it yet."""
    if not files:
        return []
    labels = by_image(tree, files)
    images = images_for(tree, labels, backgrounds)
    in_folder = Counter(key[:-1] for key in images)
    labels_in_folder = Counter(key[:-1] for key in labels)
    names = {key: label for key, label in labels.items() if key[:-1] in in_folder} | images
    orphans = sorted({"/".join(label[:-1]) for key, label in labels.items() if key not in names})
    if not labels.keys() & images.keys():
        tree.notes.append(f"no image goes with the labels of {tree.path(files[0]).parent}")
        return []
    if orphans:
        tree.notes.append(f"label folders with no images, and so left out: {first_few(orphans)}")
    for key in sorted(images.keys() & labels.keys()):
        if key != key_of(labels[key]):
            example = f"{'/'.join(labels[key])} with {'/'.join(images[key])}"
            tree.notes.append(f"labels and images in other folders pair up by stem, as {example}")
            break

    splits = Splits(tree, names, labels, declarations)
    keys_of_split = defaultdict(list)
    for key in sorted(names):
        keys_of_split[splits.of(key)[0]].append(key)
    if None in keys_of_split and len(keys_of_split) > 1:
        stray = ["/".join(names[key]) for key in keys_of_split.pop(None)]
        note = f"{len(stray):,} images are in no split, and left out"
        tree.notes.append(f"{note}: {first_few(stray)}")

    entries = defaultdict(list)
    for split, keys in keys_of_split.items():
        for key in keys:
            entry: Image = {"annotations": []}
            if key in labels:
                with reading(tree.path(labels[key])):
                    entry = read_label(labels[key], splits.of(key)[1])
                    if len(entry["annotations"]) > MAX_BOXES:
                        raise ValueError(f"it has more boxes than the limit of {MAX_BOXES:,}")
            entries[split].append(entry | {"file_name": "/".join(names[key])})

    sources = []
    for split, coco in gather(entries, tree.rules).items():
        keys = keys_of_split[split]
        annotations, _ = read_coco(tree.path(labels.get(keys[0], names[keys[0]])).parent, coco)
        for key, frame in zip(keys, annotations.frames, strict=True):
            frame.labelled = key in labels or 2 * labels_in_folder[key[:-1]] >= in_folder[key[:-1]]
            if key in images:  # a label that has lost its image is reported later
                attach(tree, frame, images[key])
        annotations.split = split
        sources.append(annotations)
    return sources


def by_image(tree: Tree, files: Sequence[Parts]) -> dict[Key, Parts]:
    """Each label file, by its image's key. That is its own, unless its folder has another name."""
    labels = {key_of(parts): parts for parts in files}
    if tree.rules < 3:
        return labels
    image_stems = stems_by_folder(tree.ending(*IMAGE_SUFFIXES))
    partners = partner_folders(tree, stems_by_folder(files), image_stems)
    for key in [key for key in labels if key[:-1] in partners]:
        label, folders = labels.pop(key), partners[key[:-1]]
        keys = [(*folder, key[-1]) for folder in folders if key[-1] in image_stems[folder]]
        keys = keys or [(*folders[0], key[-1])]
        if len(keys) > 1 or keys[0] in labels:
            rival = keys[1] if len(keys) > 1 else labels[keys[0]]
            cause = f"it could label {'/'.join(keys[0])}, but there is {'/'.join(rival)} too"
            raise Problem(f"{tree.path(label)}: {cause}; name the folders `images` and `labels`")
        labels[keys[0]] = label
    return labels


def stems_by_folder(files: Sequence[Parts]) -> dict[Key, set[str]]:
    stems = defaultdict(set)
    for key in map(key_of, files):
        stems[key[:-1]].add(key[-1])
    return stems


def partner_folders(
    tree: Tree, labels: dict[Key, set[str]], images: dict[Key, set[str]]
) -> dict[Key, list[Key]]:
    """A label folder pairs with an image folder that has its stems, if each one's path is the
    likest to the other's, and neither has a partner already, in any format."""
    texts = stems_by_folder(tree.ending(".txt", ".xml"))
    taken = {folder for folder in images if images[folder] & texts[folder]}
    distances = {}
    least: dict[tuple[str, Key], int] = {}
    for label in sorted(labels.keys() - taken):
        for image in images:
            if not labels[label].isdisjoint(images[image]) and not contradict(label, image):
                distance = distances[label, image] = len(words_of(label) ^ words_of(image))
                for end in (("label", label), ("image", image)):
                    least[end] = min(distance, least.get(end, distance))

    partners = defaultdict(list)
    for (label, image), distance in distances.items():
        if image not in taken and distance == least["label", label] == least["image", image]:
            partners[label].append(image)
    return partners


def words_of(folder: Key) -> set[str]:
    return set(re.findall(r"[^\W_]+", " ".join(folder))) - FILLER_WORDS


def contradict(first: Key, second: Key) -> bool:
    for meaning_of in (split_of, view_of):
        if len({meaning_of(*first), meaning_of(*second)} - {None}) > 1:
            return True
    return differ_in_number("/".join(first), "/".join(second))


def images_for(tree: Tree, labels: dict[Key, Parts], backgrounds: bool) -> dict[Key, Parts]:
    """Each label's image and, with `backgrounds`, the other images of their folders."""
    folders = {key[:-1] for key in labels} if backgrounds else set()
    images: dict[Key, Parts] = {}
    left_out = []
    for image in tree.ending(*IMAGE_SUFFIXES):
        key = key_of(image)
        if key in labels and images.setdefault(key, image) != image:
            cause = "two images have this name, so it could label either"
            raise Problem(f"{tree.path(labels[key])}: {cause}")
        if key[:-1] in folders:
            images.setdefault(key, image)
        elif key not in labels:
            left_out.append("/".join(image))
    if left_out and images:
        note = f"{len(left_out):,} images have no labels, and are left out"
        tree.notes.append(f"{note}: {first_few(left_out)}")
    return images
