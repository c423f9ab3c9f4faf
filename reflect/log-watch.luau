-- Has each new kind of error in app.log explained, once a day at most, and keeps the answers in findings/.
-- It takes five errors from each burst of lines.
TAIL = "app.log"
SETTLE = "2s"

function check(event: any)
	local tasks = {}
	for at, line in event.lines do
		if #tasks < 5 and (line:find("ERROR") or line:find("FATAL") or line:find("level=error")) then
			local after = table.concat(event.lines, "\n", at, math.min(at + 30, #event.lines))
			table.insert(tasks, {
				input = `Find the likely cause of this error in {event.path}, and say what would mend it.\n\n{after}`,
				policy = "read-only",
				-- Lines that differ only in their times, counts and ids are of one kind.
				key = `{os.date("%Y-%m-%d")} {(line:gsub("%w*%d%w*", "#"))}`,
			})
		end
	end
	return tasks
end

function on_done(ending)
	if ending.state == "done" then
		eva.call("write", { path = `findings/{ending.id}.md`, content = `# {ending.key}\n\n{ending.result}\n` })
	end
end
