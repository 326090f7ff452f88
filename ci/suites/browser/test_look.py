"""Small screens and contrast."""

import pytest
from records import report, result, write_run

# WCAG's ratio of an element's colour to its own background.
CONTRAST = """(element) => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d");
  const luminance = (colour) => {
    canvas.fillStyle = colour;
    canvas.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((byte) =>
      byte <= 10 ? byte / 255 / 12.92 : ((byte / 255 + 0.055) / 1.055) ** 2.4);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const { color, backgroundColor } = getComputedStyle(element);
  const ratio = luminance(color) / luminance(backgroundColor);
  return Math.max(ratio, 1 / ratio);
}"""


@pytest.fixture
def phone(page):
    page.set_viewport_size({"width": 360, "height": 740})
    return page


def test_a_phone_needs_no_sideways_scrolling(phone):
    assert phone.evaluate("document.documentElement.scrollWidth") <= 360
    phone.locator(".row", has_text="test_listed").click()
    assert phone.locator("dialog").evaluate("(dialog) => dialog.scrollWidth") <= 360


def test_a_phones_pager_is_on_one_line(visit, binary, tmp_path):
    events = [result(f"test_{at}") for at in range(1000)]
    phone = visit(report(binary, tmp_path, write_run(tmp_path / "run", events)), "#page=39")
    for width in range(320, 721, 20):
        phone.set_viewport_size({"width": width, "height": 740})
        boxes = [part.bounding_box() for part in phone.locator(".pager > *").all()]
        assert len({round(box["y"] + box["height"] / 2) for box in boxes}) == 1, width
        assert boxes[0]["height"] < 25, width


def test_a_phones_rows_fit_a_finger(phone):
    targets = phone.locator(".member, .row, .gauge, .chip, .pager button").filter(visible=True)
    assert min(target.bounding_box()["height"] for target in targets.all()) >= 44


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_red_badge_has_enough_contrast(browser, full, scheme):
    with browser.new_context(color_scheme=scheme) as context:
        page = context.new_page()
        page.goto(full.as_uri())
        assert page.locator(".size").first.evaluate(CONTRAST) >= 4.5
