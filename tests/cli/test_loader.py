import pytest

APP_SOURCE = """
app = FastAPI(openapi_url=None, dependencies=[Limiter().depends("1/hour")])
app.get("/")(lambda: None)

def create_app(settings=None, database=None, debug=False):
    return app
"""


@pytest.mark.parametrize(
    "target", ["shop:app", "shop", " shop : app ", "shop.py", "./shop.py:app", "shop:create_app()"]
)
def test_each_import_string_form_loads_app(project, target):
    project.write_module(APP_SOURCE)
    assert project.run_command("routes", target).lines[1] == "GET / 1/hour (route)"


@pytest.mark.parametrize("arguments", [["shop:app", "--app-dir", ".."], ["../shop.py:create_app"]])
def test_app_loads_from_other_directory(project, monkeypatch, arguments):
    project.write_module(APP_SOURCE)
    (working_directory := project.directory / "other").mkdir()
    monkeypatch.chdir(working_directory)
    assert project.run_command("routes", *arguments, "--check").exit_status == 0


@pytest.mark.parametrize(
    ("source", "target", "expected_error"),
    [
        ("", "shpo:app", "no module 'shpo' in "),
        ("", "shop:app", "module 'shop' has no attribute 'app'"),
        ("", "", "specify the app as in 'main:app'"),
        ("", "shop:a b", "specify the app as in 'main:app'"),
        ("app = {}", "shop:app", "app is a dict, not an ASGI app"),
        ("app = Limiter()", "shop:app", "a Limiter has no routes"),
        ("import absent", "shop:app", "shop.py, line 9: ModuleNotFoundError: No module named"),
        ("def (", "shop:app", "SyntaxError: invalid syntax (shop.py, line 9)"),
        ("raise SystemExit(0)", "shop:app", "SystemExit: 0"),
        ("Rule('5/minuet')", "shop:app", "shop.py, line 9: cannot parse the limit '5/minuet'"),
        ("def app(): 1 / 0", "shop:app", "shop.py, line 9: ZeroDivisionError"),
        (
            "app = FastAPI(); app.add_middleware(RateLimitMiddleware, limit='5/minuet')",
            "shop:app",
            "cannot parse the limit '5/minuet'",
        ),
        ("raise OSError('no postgres://a:hunter2@db/shop')", "shop", "postgres://***@db/shop"),
        ("raise OSError('redis://db?password=hunter2')", "shop", "redis://db?***"),
        ("raise ValueError('bad settings\\npassword=hunter2')", "shop", "bad settings"),
        ("Limiter('redis://:hunter2@db:port')", "shop", "[:port][/database]"),
    ],
)
def test_load_failure_prints_one_redacted_line(project, source, target, expected_error):
    project.write_module(source)
    error = project.run_command("routes", target).get_error()
    assert expected_error in error
    assert "hunter2" not in error
