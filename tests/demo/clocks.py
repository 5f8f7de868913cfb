"""The start time that the server's and the page's manual clocks share."""

START_TIME = 1_800_000_000
"""08:00 UTC in Unix seconds, which is an edge of every window in the demo."""


def pause_page_clock(page):
    """Replace the clock of `page` with a manual one, paused at `START_TIME`."""
    page.clock.install(time=START_TIME - 3600)
    page.clock.pause_at(START_TIME)
