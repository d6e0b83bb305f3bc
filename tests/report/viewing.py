"""Reads a page in the browser as its user would."""

import re

_SECONDS = {"s": 1, "ms": 1e-3, "µs": 1e-6}


def in_view(page):
    return [float(page.get_attribute("#lanes", f"data-{end}")) for end in ("from", "until")]


def seconds(text):
    figure, unit = re.search(r"([\d,.]+) ([mµ]?s)$", text).groups()
    return float(figure.replace(",", "")) * _SECONDS[unit]


def place(page, time_s, height=0.5, canvas=None):
    """The point at that time, by default of the requests' lane."""
    canvas = canvas or page.locator("#requests")
    canvas.evaluate("canvas => canvas.scrollIntoView({block: 'center'})")
    box, (from_s, until_s) = canvas.locator(".ground").bounding_box(), in_view(page)
    share = (time_s - from_s) / (until_s - from_s)
    return box["x"] + share * box["width"], box["y"] + height * box["height"]


def lane(page, title):
    """Its rows."""
    return page.locator(f"#lanes .lane[aria-label^='{title}']")


def labels(rows):
    return rows.locator("text").all_text_contents()


def tip_at(page, title, time_s, row=0):
    page.mouse.move(*place(page, time_s, canvas=lane(page, title).nth(row)))
    return page.inner_text("#tip")


def panel(page, table):
    """The timed rows of a table about the chosen request: their text, and their seconds."""
    rows = (
        row.strip().rsplit("\t", 1)
        for row in page.locator(f"#request {table} tr").all_inner_texts()
    )
    return [(row[0].strip(), seconds(row[1].strip())) for row in rows if len(row) > 1]


def contrast(*colours):
    """As WCAG defines it, of two colours such as `rgb(1, 2, 3)`."""

    def luminance(colour):
        parts = (int(part) / 255 for part in re.findall(r"\d+", colour)[:3])
        red, green, blue = (
            p / 12.92 if p <= 0.04045 else ((p + 0.055) / 1.055) ** 2.4 for p in parts
        )
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05

    return max(map(luminance, colours)) / min(map(luminance, colours))
