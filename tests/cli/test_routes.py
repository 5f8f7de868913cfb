"""The `routes` command."""

APP_SOURCE = """
limiter = Limiter()
app = FastAPI(openapi_url=None)
app.add_middleware(
    RateLimitMiddleware,
    limiter=limiter,
    rules=[
        Rule("60/minute", path="/api/*"),
        Rule("5/minute", path="/lgoin", methods=["POST"]),
        Rule("1/minute", path="/about", shadow=True),
    ],
    exempt=["/health"],
)
print("loading")

def get_plan_limit(request): ...

@app.get("/health")
def get_health(): ...

@app.get("/about")
def get_about(): ...

@app.post("/login")
@limiter.limit("3/minute", name="login", ban="1 hour", key=keys.ip)
def log_in(): ...

@app.websocket("/chat", dependencies=[limiter.depends(Concurrency(2))])
async def handle_chat(socket: WebSocket): ...

router = APIRouter(dependencies=[limiter.depends(get_plan_limit, key=keys.header("X-API-Key"))])

@router.get("/items/{id}")
@limiter.limit("100/minute")
def get_item(id: int): ...

app.include_router(router, prefix="/api")
app.mount("/static", PlainTextResponse("file"))
"""


def test_table_lists_each_route_with_limits_and_findings(project):
    project.write_module(APP_SOURCE)
    result = project.run_command("routes", "shop:app")
    assert (result.exit_status, result.stderr) == (0, "loading\n")
    assert result.lines == [
        "METHOD PATH LIMITS",
        "GET /health exempt",
        "GET /about NO LIMIT; 1/minute (middleware, shadow)",
        "POST /login 3/minute (route, 'login', by keys.ip, bans)",
        "WEBSOCKET /chat 2 at once (route)",
        "GET /api/items/{id} 60/minute (middleware); "
        "get_plan_limit() (route, by keys.header('x-api-key')); 100/minute UNREACHABLE (route)",
        "* /static/* NO LIMIT",
        "",
        "4 findings",
        "GET /about has no limit",
        "GET /api/items/{id} cannot reach 100/minute: the middleware allows 60/minute",
        "* /static/* has no limit",
        "the rule 5/minute for POST /lgoin meets no route",
    ]


def test_json_is_only_output_and_check_fails_on_findings(project):
    project.write_module(APP_SOURCE)
    result = project.run_command("routes", "shop:app", "--json", "--check")
    assert result.exit_status == 1
    findings = result.json["findings"]
    assert [(finding["kind"], finding["method"], finding["path"]) for finding in findings] == [
        ("no_limit", "GET", "/about"),
        ("unreachable_limit", "GET", "/api/items/{id}"),
        ("no_limit", "*", "/static/*"),
        ("unmatched_rule", "POST", "/lgoin"),
    ]
    assert result.json["routes"][3]["rules"][0]["counted_as"] == ["WEBSOCKET /chat 2 at once"]
    assert result.json["routes"][2] == {
        "method": "POST",
        "path": "/login",
        "status": "limited",
        "rules": [
            {
                "name": "login",
                "counted_as": ["login"],
                "source": "route",
                "limits": ["3/minute"],
                "key": "keys.ip",
                "cost": 1,
                "ban": "hour",
                "conditional": False,
                "shadow": False,
                "partial": False,
                "enabled": True,
                "unreachable": {},
            }
        ],
    }


def test_check_passes_when_every_finding_is_ignored(project):
    project.write_module(APP_SOURCE)
    ignore_options = [
        f"--ignore={path}" for path in ("/about", "/static/*", "/api/items/{id}", "/lgoin")
    ]
    assert project.run_command("routes", "shop", "--check", *ignore_options[1:]).exit_status == 1
    result = project.run_command("routes", "shop", "--check", *ignore_options)
    assert (result.exit_status, result.lines[-1]) == (0, "No findings")


def test_middleware_is_listed_at_every_nesting_level(project):
    project.write_module("""
        def build_middleware(rate, **options):
            return [Middleware(RateLimitMiddleware, rate, **options)]

        def get_page(request): ...

        inner = Starlette(routes=[Route("/a", get_page), Route("/b", get_page)])
        inner.add_middleware(lambda app: RateLimitMiddleware(app, "4/hour", exempt="/b"))
        routes = [Route("/a", get_page)]
        limited_router = Router(routes, middleware=build_middleware("2/hour"))
        app = RateLimitMiddleware(
            Starlette(routes=[
                Mount("/v1/{shop}", inner),
                Mount("/v2", routes=routes, middleware=build_middleware("3/hour")),
                Mount("/v3", limited_router),
                Route("/own", get_page, middleware=build_middleware("1/hour")),
                Host("admin.example.com", Router([Route("/a", get_page, methods=["PUT"])])),
            ]),
            "9/hour",
        )
    """)
    assert project.run_command("routes", "shop:app").lines[1:] == [
        "GET /v1/{shop}/a 9/hour (middleware); 4/hour (middleware)",
        "GET /v1/{shop}/b 9/hour (middleware)",
        "GET /v2/a 9/hour (middleware); 3/hour (middleware)",
        "GET /v3/a 9/hour (middleware); 2/hour (middleware)",
        "GET /own 9/hour (middleware); 1/hour (middleware)",
        "PUT admin.example.com/a 9/hour (middleware)",
        "",
        "No findings",
    ]


def test_app_without_routes_is_listed_as_one_line(project):
    project.write_module("""
        async def raw_asgi_app(scope, receive, send): ...
        app = RateLimitMiddleware(raw_asgi_app, rules=[Rule("5/minute", path="/login")])
    """)
    assert project.run_command("routes", "shop:app").lines[1:] == [
        "* /* PARTLY LIMITED; 5/minute (middleware, some requests)",
        "",
        "1 finding",
        "some requests to * /* meet no limit",
    ]


def test_class_endpoint_methods_are_listed_separately(project):
    project.write_module("""
        from starlette.endpoints import HTTPEndpoint
        limiter = Limiter(enabled=False)

        class Form(HTTPEndpoint):
            async def get(self, request): ...

            @limiter.limit("1/minute")
            async def post(self, request): ...

        app = Starlette(routes=[Route("/form", Form)])
    """)
    assert project.run_command("routes", "shop:app").lines[1:3] == [
        "GET /form NO LIMIT",
        "POST /form 1/minute (route, limiter disabled)",
    ]


def test_rules_excluded_by_exemption_or_method_are_unmatched(project):
    project.write_module("""
        limiter = Limiter()
        app = FastAPI(openapi_url=None)
        app.add_middleware(RateLimitMiddleware, rules=[Rule("1/hour", path="/a")], exempt="/a")

        @app.get("/a", dependencies=[limiter.depends(Rule("2/hour", methods="POST"))])
        def get_a(): ...
    """)
    assert project.run_command("routes", "shop:app").lines[-2:] == [
        "the rule 1/hour for * /a meets no route",
        "the rule 2/hour for POST /* meets no route",
    ]


def test_limit_above_decorator_of_imported_router_is_bypassed(project):
    project.write_module("router = APIRouter()", name="shop_routing")
    project.write_module("""
        import shop_routing
        limiter = Limiter()

        @limiter.limit("5/minute")
        @shop_routing.router.get("/items")
        def list_items(): ...

        app = FastAPI(openapi_url=None)
        app.include_router(shop_routing.router, prefix="/api")
    """)
    assert project.run_command("routes", "shop:app").lines[1:] == [
        "GET /api/items NO LIMIT",
        "",
        "2 findings",
        "GET /api/items has no limit",
        "GET /api/items bypasses 5/minute: move @limiter.limit below the route's decorator, "
        "or register the function that limiter.limit returns",
    ]


def test_limit_applied_after_routing_fails_check_despite_middleware(project):
    project.write_module("""
        limiter = Limiter()
        app = FastAPI(openapi_url=None)
        app.add_middleware(RateLimitMiddleware, limit="60/minute")

        @app.post("/login")
        def log_in(): ...

        log_in = limiter.limit("5/minute; 20/hour")(log_in)
    """)
    result = project.run_command("routes", "shop:app", "--json", "--check")
    [finding] = result.json["findings"]
    assert result.exit_status == 1
    assert finding.pop("message").startswith("POST /login bypasses 5/minute, 20/hour: ")
    assert finding == {"kind": "bypassed_limit", "method": "POST", "path": "/login"}
    assert project.run_command("routes", "shop:app", "--check", "--ignore=/login").exit_status == 0


def test_endpoint_served_with_and_without_limit_is_not_bypassed(project):
    project.write_module("""
        app = FastAPI(openapi_url=None)

        @app.get("/internal")
        def list_items(): ...

        app.get("/public")(Limiter().limit("5/minute")(list_items))
    """)
    assert project.run_command("routes", "shop:app").lines[-2:] == [
        "1 finding",
        "GET /internal has no limit",
    ]
