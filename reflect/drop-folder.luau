-- Adds one row to ledger.jsonl for each document in inbox/, and moves a corrupt one to rejected/.
WATCH = "inbox/*"

local text = { type = "string" }
local ROW = {
	type = "object",
	properties = { date = text, party = text, total = { type = "number" }, currency = text, corrupt = { type = "boolean" } },
	anyOf = { { required = { "date", "party", "total" } }, { required = { "corrupt" }, properties = { corrupt = { const = true } } } },
}
-- `on_done` may hear an ending twice, or of a file that has changed since and has another task.
local APPEND = [[test -e "$1" && test "$(sha256sum < "$1")" != "$2  -" && exit
grep -qsF "$2" ledger.jsonl || printf '%s\n' "$3" >> ledger.jsonl]]

function check(event)
	local input = `Read the invoice {event.path} and give its data. If it is damaged or no invoice, give only "corrupt".`
	return { input = input, output_schema = ROW, policy = "read-only" }
end

function on_done(ending)
	if ending.state == "done" then
		local invoice = eva.json.decode(ending.result)
		local path, hash = ending.event.path, ending.event.sha256
		assert(not invoice.corrupt, `{path} is corrupt, or no invoice`)
		local row = eva.json.encode({ file = path, sha256 = hash, invoice = invoice })
		eva.call("shell", { command = { "sh", "-c", APPEND, "sh", path, hash, row } })
	end
end

-- A task that failed, as in an outage, leaves its file where `eva dead-letters retry` expects it.
function on_dead(letter)
	if letter.kind == "on_done" then
		local move = [[mkdir -p rejected; test ! -e "$1" || mv --backup=numbered -- "$1" rejected/]]
		eva.call("shell", { command = { "sh", "-c", move, "sh", letter.event.path } })
	end
end
