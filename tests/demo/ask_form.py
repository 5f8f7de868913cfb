"""A page object for the "Ask a question" form."""

from playwright.sync_api import expect


class AskForm:
    def __init__(self, page):
        self.page = page
        self.section = page.locator("#ask")
        self.input = self.section.get_by_label("Your question")
        self.button = self.section.get_by_role("button")
        self.status = self.section.get_by_role("status")
        self.countdown = self.section.locator(".countdown")
        self.warning = self.section.locator(".warning")
        self.answers = self.section.locator(".answer")

    def select_option(self, label):
        self.section.get_by_label(label).check()

    def submit_admitted(self, question_count=1):
        """Submit `question_count` questions, and wait for each answer."""
        for _ in range(question_count):
            answer_count = self.answers.count()
            self.button.click()
            expect(self.answers).to_have_count(answer_count + 1)

    def submit_refused(self):
        """Submit a question, and wait until the refusal locks the button."""
        self.button.click()
        expect(self.button).to_be_disabled()

    def exceed_limit(self):
        self.submit_admitted(3)
        self.submit_refused()
