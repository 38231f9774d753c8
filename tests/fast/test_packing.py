import numpy as np
import pytest
import torch
from helpers import small_florence

from benchmark import workload
from curriculum import Curriculum
from decode.vocabulary import Vocabulary
from fast.packing import Grid, Shapes


@pytest.fixture(scope="module")
def lengths():
    """Of the targets in a training set like MAVREC's: the aerial images, and then the ground ones."""
    vocabulary = Vocabulary(small_florence(workload.CLASSES)[1].tokenizer, workload.CLASSES)
    counts = np.random.default_rng(0).permuted(np.reshape(workload.box_counts(4000), (2, -1)), axis=1)
    return np.array([len(target) for target in workload.make_targets(counts.ravel().tolist(), vocabulary)])


@pytest.mark.parametrize("chance", [0.0, 1.0])
@pytest.mark.parametrize("images", [8, 16])
def test_an_epoch_like_mavrecs_has_few_shapes_and_little_filler(lengths, images, chance):
    shapes = Shapes.for_targets(lengths.tolist(), images)
    pairs = [(2000 + number, number) for number in range(2000)]
    curriculum = Curriculum(images=4000, pairs=pairs, batch=16, epochs=1, seed=0, chances=(chance, chance))
    grids = []
    for _, step in curriculum.steps():
        grids += [Grid.of(part.tolist(), shapes, torch.device("cpu")) for part in lengths[step].reshape(-1, images)]
    assert len({(grid.cells.shape, grid.mask.shape) for grid in grids if grid.fixed}) <= 8
    assert np.mean([grid.fixed for grid in grids]) > 0.99
    assert 1 - lengths.sum() / sum(len(grid.cells) for grid in grids) < 0.15


@pytest.mark.parametrize("seed", range(10))
def test_spreading_puts_each_target_in_its_row_and_packing_undoes_it(seed):
    rng = np.random.default_rng(seed)
    all_lengths = rng.integers(2, rng.integers(3, 200), size=50).tolist()
    shapes = Shapes.for_targets(all_lengths, 4)
    for lengths in (all_lengths[:4], all_lengths[:3], [max(all_lengths)] * 4):
        grid = Grid.of(lengths, shapes, torch.device("cpu"))
        real = torch.arange(1, sum(lengths) + 1)
        packed = grid.with_filler(real)[:, None]
        assert torch.equal(grid.spread(packed)[grid.mask][:, 0], real) and grid.mask.sum(1).tolist() == lengths
        assert torch.equal(grid.pack(grid.spread(packed)), packed)
        assert grid.positions()[: len(real)].tolist() == [place for length in lengths for place in range(length)]
