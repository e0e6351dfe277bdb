"""The default engine: the role's own command line, as written."""

from meshwright.engines.interface import Command, Engine, Role, SettingError


class CommandEngine(Engine):
    name = "command"
    planned = False

    def command(self, role: Role) -> Command:
        if not role.run:
            raise SettingError(
                ("run",),
                f"the role {role.name!r} has nothing to run",
                remedy="Give it `run: [python, train.py]`, or an `engine`.",
            )
        if role.settings:
            raise SettingError(
                ("settings",),
                f"the role {role.name!r} has `settings`, which a plain command never sees",
                remedy="Pass them in `run` or `env`, or name an `engine`.",
            )
        return Command((*role.run, *role.args), per=role.per or "gpu")


ENGINE = CommandEngine()
