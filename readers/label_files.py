"""What YOLO, Pascal VOC and VisDrone share: a label file for each image, with the same stem."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from readers.checks import reading
from readers.coco import attach
from readers.coco_file import Image, read_coco, to_coco
from readers.declarations import Declaration, Names, Splits, key_of
from readers.finder import Key, Parts, nearest
from readers.frames import MAX_BOXES, Annotations
from readers.layout import IMAGE_SUFFIXES, Tree
from readers.words import FILLER_WORDS, differ_in_number, split_of, view_of
from runtime.cli import Problem, first_few

ReadLabel = Callable[[Parts, Names], Image]  # a file, and any class names declared for it


def read_label_files(
    tree: Tree,
    files: Sequence[Parts],
    read_label: ReadLabel,
    declarations: Sequence[Declaration] = (),
    backgrounds: bool = False,
) -> list[Annotations]:
    """Each split's frames. With `backgrounds`, an image with no label file is a background image,
    unless most images in its folder have none: those have not been labelled yet."""
    labels = by_image(tree, files)
    images = images_for(tree, labels, backgrounds)
    in_folder = Counter(key[:-1] for key in images)
    labels_in_folder = Counter(key[:-1] for key in labels)
    names = {key: label for key, label in labels.items() if key[:-1] in in_folder} | images
    orphans = sorted({"/".join(label[:-1]) for key, label in labels.items() if key not in names})
    if orphans:
        tree.notes.append(f"label folders that match no image are left out: {first_few(orphans)}")
    if not images:
        return []

    splits = Splits(tree, names, declarations)
    keys_of_split = defaultdict(list)
    for key in sorted(names):
        keys_of_split[splits.of(key, labels.get(key, ()))].append(key)
    if None in keys_of_split and len(keys_of_split) > 1:
        stray = ["/".join(names[key]) for key in keys_of_split.pop(None)]
        tree.notes.append(f"{len(stray):,} images in no split are left out: {first_few(stray)}")

    def entry_of(key: Key) -> Image:
        entry: Image = {"annotations": []}
        if key in labels:
            with reading(tree.path(labels[key])):
                entry = read_label(labels[key], splits.class_names(key))
                if len(entry["annotations"]) > MAX_BOXES:
                    raise ValueError(f"it has more boxes than the limit of {MAX_BOXES:,}")
        return entry | {"file_name": "/".join(names[key])}

    sources = []
    entries = {split: list(map(entry_of, keys)) for split, keys in keys_of_split.items()}
    for split, coco in to_coco(entries, tree.rules).items():
        keys = keys_of_split[split]
        annotations, _ = read_coco(tree.path(labels.get(keys[0], names[keys[0]])).parent, coco)
        for key, frame in zip(keys, annotations.frames, strict=True):
            frame.labelled = key in labels or 2 * labels_in_folder[key[:-1]] >= in_folder[key[:-1]]
            if key in images:  # check_images reports a label whose image is missing
                attach(tree, frame, images[key])
        annotations.split = split
        sources.append(annotations)
    return sources


def by_image(tree: Tree, files: Sequence[Parts]) -> dict[Key, Parts]:
    """Each label file, by its image's key. A label folder with an unusual name pairs with an image
    folder if each is the most similar to the other, and neither has a partner already."""
    labels = {key_of(parts): parts for parts in files}
    if tree.rules < 3:
        return labels
    images = stems_by_folder(tree.ending(*IMAGE_SUFFIXES))
    texts = stems_by_folder(tree.ending(".txt", ".xml"))
    taken = {folder for folder in images if images[folder] & texts[folder]}
    free = stems_by_folder([parts for parts in files if key_of(parts)[:-1] not in taken])
    choices = {
        folder: most_similar(folder, images[folder], free) for folder in images.keys() - taken
    }
    for folder, stems in free.items():
        likely = most_similar(folder, stems, images)
        partners = [other for other in likely if folder in choices.get(other, ())]
        if not partners:
            continue
        for stem in sorted(stems):
            label = labels.pop((*folder, stem))
            keys = [(*other, stem) for other in partners if stem in images[other]]
            key, *rivals = keys or [(*partners[0], stem)]
            if rivals or key in labels:
                rival = rivals[0] if rivals else labels[key]
                cause = f"it could label {'/'.join(key)}, but there is {'/'.join(rival)} too"
                raise Problem(f"{tree.path(label)}: {cause}; name the folders images and labels")
            labels[key] = label
    return labels


def stems_by_folder(files: Sequence[Parts]) -> dict[Key, set[str]]:
    stems = defaultdict(set)
    for key in map(key_of, files):
        stems[key[:-1]].add(key[-1])
    return stems


def most_similar(folder: Key, stems: set[str], others: dict[Key, set[str]]) -> list[Key]:
    """Of the folders that share any of `stems`, those whose path differs in the fewest words."""
    sharing = [other for other in others if not stems.isdisjoint(others[other])]
    possible = [other for other in sharing if not contradict(folder, other)]
    return nearest(possible, lambda other: -len(words_of(folder) ^ words_of(other)))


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
    matched = sorted(images.keys() & labels.keys())
    if not matched:
        return {}
    if left_out:
        note = f"{len(left_out):,} images have no labels, and are left out"
        tree.notes.append(f"{note}: {first_few(left_out)}")
    apart = [key for key in matched if key != key_of(labels[key])]
    if apart:
        example = f"{'/'.join(labels[apart[0]])} with {'/'.join(images[apart[0]])}"
        tree.notes.append(f"labels are matched to images by file name, such as {example}")
    return images
