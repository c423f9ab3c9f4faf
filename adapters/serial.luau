--!strict
-- What an earlier call left unread is dropped first, so that it cannot pass for this answer.
local TALK = [[
exec 3<> "$DEVICE" && stty "$BAUD" raw -echo clocal <&3 || exit
while read -r -t 0.02 <&3; do :; done
printf '%s\r\n' "$1" >&3
IFS= read -r -t 5 answer <&3 || { echo "the device did not answer within 5 s" >&2; exit 1; }
printf %s "${answer%$'\r'}"
]]

function run(arguments: { line: string }): string
	return eva.call("shell", { command = { "bash", "-c", TALK, "serial", arguments.line } })
end
