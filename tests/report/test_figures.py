from pretrain.report.figures import niah_plot


def needles(partial):
    by_depth = [{"score": 0.0, "samples": 2}, {"score": None, "samples": 0}]
    cell = {"length": 512, "mean_tokens": 384.0, "beyond_context": False, "by_depth": by_depth}
    return {
        "tasks": {"niah_single_1": [cell]},
        "settings": {"lengths": [512]},
        "depth_edges": [0.0, 0.5, 1.0],
        "partial": partial,
    }


def test_a_depth_without_prompts_does_not_read_as_a_miss():
    axes = niah_plot(needles([])).figure.axes[0]
    assert [text.get_text() for text in axes.texts] == ["0", "untested"]


def test_the_heat_map_of_a_limited_run_says_so():
    assert "2 samples a cell" in niah_plot(needles(["2 samples a cell, not 500."])).figure.get_supxlabel()
    assert "paper's setting" not in niah_plot(needles([])).figure.get_supxlabel()
