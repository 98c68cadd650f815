import sys


def main() -> None:
    try:
        from jetfarm.cli.loop import exit_after
        from jetfarm.cli.main import app

        exit_after(app, sys.argv[1] if sys.argv[1:] and sys.argv[1].isalpha() else "jetfarm")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
