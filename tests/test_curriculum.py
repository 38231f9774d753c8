import numpy as np
import pytest

from curriculum import Curriculum, epoch_steps, p_pair, pair_share, random_partners


def test_equation_3():
    assert [p_pair(t) for t in (0, 0.3, 0.5, 0.7, 1)] == pytest.approx([1, 1, 0.5, 0, 0])
    assert [p_pair(t, 0.5, 0.5) for t in (0.49, 0.5)] == [1, 0]


@pytest.mark.parametrize("seed", range(30))
def test_each_image_comes_once_an_epoch(seed):
    rng = np.random.default_rng(seed)
    count, batch = int(rng.integers(1, 60)), 2 * int(rng.integers(1, 9))
    pairs = rng.permutation(count)[: 2 * rng.integers(count // 2 + 1)].reshape(-1, 2).tolist()
    steps = epoch_steps(count, pairs, rng.random(-(-count // batch)), batch, seed, 1)
    assert sorted(sum(steps, [])) == list(range(count))
    assert all(len(step) == batch for step in steps[:-1]) and steps[-1]


def test_the_share_of_pairs_follows_p_pair():
    pairs = [(i, i + 4000) for i in range(4000)]
    for epoch in range(10):
        chances = [p_pair((epoch + step / 500) / 10) for step in range(500)]
        shares = [pair_share(step, set(pairs)) for step in epoch_steps(8000, pairs, chances, 16, 42, epoch)]
        for half in (slice(250), slice(250, None)):
            assert np.mean(shares[half]) == pytest.approx(np.mean(chances[half]), abs=0.035)
        assert epoch >= 3 or min(shares) == 1


def test_order_depends_on_seed_and_epoch_alone():
    def order(seed, epoch):
        return epoch_steps(40, [(i, i + 20) for i in range(20)], [0.5] * 5, 8, seed, epoch)

    assert order(1, 1) == order(1, 1)
    assert order(1, 2) != order(1, 1) != order(2, 1)


def test_singles_leave_every_pair_together_and_spread_over_the_epoch():
    pairs = {(i, i + 100) for i in range(100)}
    shares = [pair_share(step, pairs) for step in epoch_steps(800, sorted(pairs), [1] * 50, 16, 0, 1)]
    assert sum(shares) * 8 == 100
    assert np.mean(shares[25:]) == pytest.approx(0.25, abs=0.1)


def test_random_partners_keep_the_views_balanced_but_not_the_moment():
    pairs = [(i, i + 100) for i in range(100)]
    grounds, aerials = zip(*(mixed := random_partners(pairs, 0, 1)), strict=True)
    assert (sorted(grounds), sorted(aerials)) == (list(range(100)), list(range(100, 200)))
    assert len(set(mixed) & set(pairs)) < 6


@pytest.mark.parametrize("shuffle_partners", [False, True])
def test_an_epoch_of_several_passes_has_each_image_once_in_each(shuffle_partners):
    settings = {"images": 10, "pairs": [(0, 5), (1, 6), (2, 7)], "batch": 4, "seed": 1}
    curriculum = Curriculum(**settings, epochs=2, passes=3, shuffle_partners=shuffle_partners)
    assert [curriculum.epoch(number) for number, _ in curriculum.steps()] == [1] * 9 + [2] * 9
    assert list(curriculum.steps(7)) == list(
        Curriculum(**settings, epochs=6, shuffle_partners=shuffle_partners).steps(7)
    )
