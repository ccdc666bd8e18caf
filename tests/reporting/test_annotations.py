from fgrpo.reporting.annotations import annotations
from fgrpo.reporting.charts import Line, Panel, style


def sides(points):
    frame = Line([0, 100], [0, 100], style(0))
    noted = [Line([x], [y], style(1), ["1e-5"]) for x, y in points]
    return [(note.right, note.above) for note in annotations(Panel("", "", lines=[frame, *noted]))]


def test_texts_far_apart_stand_above_and_to_the_right():
    assert sides([(20, 20), (60, 60)]) == [(True, True)] * 2


def test_four_texts_at_one_point_take_its_four_corners():
    assert len(set(sides([(50, 50)] * 4))) == 4


def test_a_text_at_the_far_corner_stays_inside_the_panel():
    assert sides([(100, 100)]) == [(False, False)]


def test_a_point_that_is_not_drawn_has_no_text():
    assert sides([(50, float("nan"))]) == []


def test_a_text_avoids_a_point_that_has_no_text():
    lines = [Line([0, 53, 100], [0, 54, 100], style(0)), Line([50], [50], style(1), ["1e-5"])]
    assert [(note.right, note.above) for note in annotations(Panel("", "", lines=lines))] == [(True, False)]
