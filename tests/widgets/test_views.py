"""The layout and attention views."""

import itertools
import math
from xml.etree import ElementTree

import pytest
import torch

import etvk_lab as lab
from etvk_lab.base.options import PACKINGS


@pytest.mark.parametrize("packing", PACKINGS)
def test_texels_follow_et_vk(packing):
    shape, axis = (2, 5, 3, 6), {"width": 3, "height": 2, "channels": 1}[packing]
    view = lab.LayoutView(shape, "texture", packing)
    counts = [math.ceil(n / 4) if a == axis else n for a, n in enumerate(shape)]
    for index in itertools.product(*map(range, shape)):
        n, c, h, w = (i // 4 if a == axis else i for a, i in enumerate(index))
        assert view.place(*index) == (w, h, n * counts[1] + c, index[axis] % 4)
    assert view.wasted_bytes == 4 * (4 * math.prod(counts) - math.prod(shape))
    cells = ElementTree.fromstring(view.frame["svg"]).findall(".//*[@data-tip]")
    padding = [cell for cell in cells if cell.get("data-tip").startswith("Padding")]
    assert 4 * len(padding) == view.wasted_bytes


def test_a_buffer_is_padded_and_ordered_by_its_packing():
    view = lab.LayoutView(torch.zeros(3, 5, dtype=torch.float16), "buffer", pad={1: 4})
    assert (view.place(2, 1), view.wasted_bytes) == (17, 18)
    view.update(packing="height", pad={})
    assert (view.place(2, 1), view.wasted_bytes) == (5, 0)


def test_shapes_at_the_edges():
    assert lab.LayoutView(()).wasted_bytes == 12
    assert lab.LayoutView((7,), packing="channels").wasted_bytes == 7 * 12
    assert "its rank is 5" in repr(lab.LayoutView((1, 2, 1, 2, 3)))
    large = lab.LayoutView((3, 224, 224), packing="channels")
    assert "too many to draw" in repr(large) and large.wasted_bytes == 4 * 224 * 224


def test_a_bad_setting_is_refused_and_changes_nothing():
    view = lab.LayoutView((2, 3))
    before = view.frame
    for change in ({"shape": (0, 2)}, {"storage": "textur"}, {"pad": {2: 4}}, {"shap": (1,)}):
        with pytest.raises(lab.LabError):
            view.update(**change)
    assert view.frame == before and view.shape == (2, 3) and view.storage == "texture"
    with pytest.raises(lab.LabError, match="not an index"):
        view.place(2, 0)
    for arguments in ({"lengths": (9, 9)}, {"lengths": ()}, {"heads": 3}, {"step": 5}):
        with pytest.raises(lab.LabError):
            lab.AttentionView(**arguments)


@pytest.mark.parametrize("storage", ["buffer", "texture"])
def test_attention_shows_what_the_device_holds(storage):
    view, pos = lab.AttentionView(storage=storage, head=3), 0
    earlier = torch.zeros(1, 16, 2, 8)
    for view.step, length in enumerate((5, 1, 1, 3, 1)):
        keys, cache, scores = pos + length, view.read("k_cache"), view.read("scores")
        assert torch.equal(cache[:, :pos], earlier[:, :pos])
        assert cache[:, :keys].all() and not cache[:, keys:].any()
        assert scores.shape == (1, 4, -(-length // 4) * 4, -(-keys // 4) * 4)
        expected = view.read("q")[0, :, 3] @ cache[0, :keys, 1].T / math.sqrt(8)
        expected[torch.ones(length, keys).triu(pos + 1).bool()] = -math.inf
        torch.testing.assert_close(scores[0, 3, :length, :keys], expected)
        assert f"scores[0, 3, 0, 0] = {scores[0, 3, 0, 0]:.4g}" in view.frame["svg"]
        assert not view.frame["note"]
        pos, earlier = keys, cache
    bundle, _ = view._repr_mimebundle_()
    assert '<img src="data:image/svg+xml' in bundle["text/html"]
    ElementTree.fromstring(view.to_svg())


@pytest.mark.parametrize("make", [lab.LayoutView, lab.Workbench])
def test_a_widget_is_whole_when_its_page_first_hears_of_it(make, monkeypatch):
    opening, first_state = make.open, {}

    def watched(widget):
        first_state.update(widget.get_state())
        opening(widget)

    monkeypatch.setattr(make, "open", watched)
    make().close()
    assert first_state.get("_catalogue") or first_state["frame"]
