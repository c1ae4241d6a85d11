import unittest

from app import handler


class HandlerTest(unittest.TestCase):
    def test_it_prices_an_order(self) -> None:
        assert handler({"items": 2}, None) == {"cents": 500}
