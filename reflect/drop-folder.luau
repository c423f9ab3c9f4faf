-- Adds one row to ledger.jsonl for each document in inbox/, and moves a corrupt one to rejected/.
WATCH = "inbox/*"

local text = { type = "string" }
local ROW = {
	type = "object",
	properties = { date = text, party = text, total = { type = "number" }, currency = text, problem = text },
	anyOf = { { required = { "date", "party", "total", "currency" } }, { required = { "problem" } } },
}
-- `on_done` may hear an ending twice, so a row is added only if its file is not in the ledger.
local APPEND = [[grep -qsF -- "$1" ledger.jsonl || printf '%s\n' "$1$2" >> ledger.jsonl]]

function check(event)
	local input = `Read the invoice {event.path} and give its data. If it is corrupt or no invoice, give only "problem".`
	return { input = input, output_schema = ROW, policy = "read-only" }
end

function on_done(ending)
	if ending.state == "done" then
		local invoice = eva.json.decode(ending.result)
		if (invoice.problem or "") ~= "" then
			error(invoice.problem, 0)
		end
		local start = `\{"file":{eva.json.encode(ending.event.path)},"sha256":"{ending.event.sha256}",`
		eva.call("shell", { command = { "sh", "-c", APPEND, "sh", start, `"invoice":{eva.json.encode(invoice)}}` } })
	end
end

-- A task that failed, as in an outage, leaves its file where `eva dead-letters retry` expects it.
function on_dead(letter)
	if letter.kind == "on_done" then
		local move = [[mkdir -p rejected; test ! -e "$1" || mv --backup=numbered -- "$1" rejected/]]
		eva.call("shell", { command = { "sh", "-c", move, "sh", letter.event.path } })
	end
end
