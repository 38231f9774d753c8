"""What YOLO, Pascal VOC and VisDrone share: a label file for each image, with the same stem."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence

from readers.checks import reading
from readers.coco import attach
from readers.coco_file import Image, read_coco, to_coco
from readers.declarations import Declaration, Names, Splits, key_of
from readers.finder import MANY, Key, Namesakes, Parts, folder_words, nearest
from readers.frames import MAX_BOXES, Annotations
from readers.layout import IMAGE_SUFFIXES, Tree
from readers.words import differ_in_number, split_of, view_of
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
    if len(keys_of_split) > 1:
        keys_of_split.pop(None, None)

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
    for split, coco in to_coco(entries, tree.reader_version).items():
        keys = keys_of_split[split]
        annotations, _ = read_coco(tree.path(labels.get(keys[0], names[keys[0]])).parent, coco)
        for key, frame in zip(keys, annotations.frames, strict=True):
            frame.labelled = key in labels or 2 * labels_in_folder[key[:-1]] >= in_folder[key[:-1]]
            if frame.labelled and key not in labels:
                annotations.background.append(frame)
            if key in images:  # check_images reports a label whose image is missing
                attach(tree, frame, images[key])
        annotations.split = split
        sources.append(annotations)
    return sources


def by_image(tree: Tree, files: Sequence[Parts]) -> dict[Key, Parts]:
    """Each label file, by its image's key. A label in a folder with an unusual name takes the image
    of its stem whose folder is the most similar, unless that folder has labels of its own."""
    labels = {key_of(parts): parts for parts in files}
    if tree.reader_version < 3:
        return labels
    images = set(map(key_of, tree.ending(*IMAGE_SUFFIXES)))
    taken = {key[:-1] for key in images.intersection(map(key_of, tree.ending(".txt", ".xml")))}
    free = [key for key in labels if key[:-1] not in taken]
    if not free:
        return labels
    namesakes = Namesakes((image, image) for image in sorted(images))

    def only(label: Key, keys: list[Key]) -> Key:
        if len(keys) > 1:
            both = " and ".join("/".join(key) for key in keys[:2])
            cause = f"{both} pair equally well; name the folders `images` and `labels`"
            raise Problem(f"{tree.path(labels[label])}: its image is unclear, since {cause}")
        return keys[0]

    claims = defaultdict(list)
    for label in free:
        alike = namesakes.all(label)
        if len(alike) > MANY:
            alike = namesakes.with_rare_words(label)
        likely = [image for image in most_similar(label, alike) if image[:-1] not in taken]
        if likely:
            claims[only(label, likely)].append(label)
    partners = defaultdict(set)  # each label folder's image folders
    for image, rivals in claims.items():
        label = only(rivals[0], most_similar(image, rivals))
        partners[label[:-1]].add(image[:-1])
    for label in free:
        places = [(*folder, label[-1]) for folder in sorted(partners[label[:-1]])]
        if places:  # if none is an image, check_images reports the first as missing
            image = only(label, [place for place in places if place in images] or places[:1])
            rivals = [key_of(labels[image])] if image in labels else []
            labels[image] = labels.pop(only(label, [label, *rivals]))
    return labels


def most_similar(key: Key, others: list[Key]) -> list[Key]:
    """Those whose folders differ from the key's in the fewest words."""
    possible = [other for other in others if not contradict(key[:-1], other[:-1])]
    return nearest(possible, lambda other: -len(folder_words(key) ^ folder_words(other)))


def contradict(first: Key, second: Key) -> bool:
    for meaning_of in (split_of, view_of):
        if len({meaning_of(*first), meaning_of(*second)} - {None}) > 1:
            return True
    return differ_in_number("/".join(first), "/".join(second))


def images_for(tree: Tree, labels: dict[Key, Parts], backgrounds: bool) -> dict[Key, Parts]:
    """Each label's image and, with `backgrounds`, the other images of their folders."""
    folders = {key[:-1] for key in labels} if backgrounds else set()
    images: dict[Key, Parts] = {}
    for image in tree.ending(*IMAGE_SUFFIXES):
        key = key_of(image)
        if key in labels and images.setdefault(key, image) != image:
            cause = "two images have this name, so it could label either"
            raise Problem(f"{tree.path(labels[key])}: {cause}")
        if key[:-1] in folders:
            images.setdefault(key, image)
    matched = sorted(images.keys() & labels.keys())
    if not matched:
        return {}
    apart = [key for key in matched if key != key_of(labels[key])]
    if apart:
        example = f"{'/'.join(labels[apart[0]])} with {'/'.join(images[apart[0]])}"
        tree.notes.append(f"labels are matched to images by file name, such as {example}")
    return images
