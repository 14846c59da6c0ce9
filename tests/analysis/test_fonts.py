import warnings

from pretrain.analysis.figures import Plot, panels


def test_no_name_is_drawn_as_boxes(tmp_path):
    figure, (axes,) = panels(1)
    # No font has the last character, which Unicode has not assigned.
    axes.set_title("é 基线 \u0378")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        Plot(figure, []).files("plot")
    assert axes.get_title().startswith("é ") and axes.get_title().endswith("<U+0378>")
