"""The request lifecycle over ASGI, which the middleware, decorator and dependency share."""
