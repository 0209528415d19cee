from pathlib import Path


def pytest_addoption(parser):
    parser.addoption(
        "--cases",
        type=Path,
        default=Path(__file__).parent / "data" / "loss_cases.json",
        help="the cases that drive every back end, in the format of tests/data/loss_cases.json",
    )
