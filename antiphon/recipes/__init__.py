"""The built-in recipes: the YAML files in this folder."""

from pathlib import Path

from runtime.errors import SettingsError

BUILT_IN = {file.stem: file for file in sorted(Path(__file__).parent.glob("*.yaml"))}


def find_recipe(recipe: str | Path) -> Path:
    file = BUILT_IN.get(str(recipe), Path(recipe))
    if not file.is_file():
        raise SettingsError(
            f"'{recipe}' is neither a file nor a built-in recipe ({', '.join(BUILT_IN)})"
        )
    return file
