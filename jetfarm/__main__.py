import sys


def main() -> None:
    try:
        from jetfarm.cli.loop import exit_after
        from jetfarm.cli.main import app

        exit_after(app)
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
