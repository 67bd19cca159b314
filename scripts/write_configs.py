"""Write each config's settings again from calfuse/settings/records.py, and leave its wiring as it is."""

from calfuse.settings.commands import COMMANDS, FURTHER, WIRING

for command in COMMANDS.values():
    wiring = command.config.read_text(encoding="utf-8").partition(WIRING)[2].partition(FURTHER)[0]
    command.config.write_text(command.text(wiring), encoding="utf-8")
