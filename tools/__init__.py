"""The entry points (``cli``, ``api``, ``extract``) and the packages behind them."""
