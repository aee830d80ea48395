"""What the stages show on a run's page in Prefect."""

from prefect.artifacts import create_link_artifact, create_markdown_artifact


def show_markdown(markdown: str, key: str) -> None:
    create_markdown_artifact(markdown, key=key)


def show_link(url: str, key: str) -> None:
    create_link_artifact(url, key=key)
