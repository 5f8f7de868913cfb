"""Rules, their stored names, and the matching of requests against them."""
