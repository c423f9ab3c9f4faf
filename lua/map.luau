--!strict
-- `eva map`: a child for each item, then a reduce, in stages if the answers outgrow the window.
-- The answers stay in the children's journals. This script sees their sizes, and `after` passes them on.

type Job = { input: string, items: { string }, reduce: string?, each: { [string]: any } }

local PART = "\n\nThe answers below are only a part of them all, and your answer will be combined with others in the "
	.. "same way. Keep every fact and figure that the final answer needs."
local COMBINE = "\n\nEach answer below already covers a part of the items. Combine them."
-- What `after` adds around an answer.
local WRAPPING = 50

local function runAll(specs: { Spec }, what: string, each: any): { Child }
	local children: { Child } = eva.json.decode(eva.call("spawn", { tasks = specs, brief = true, each = each }))
	local undone, first = 0, nil :: Child?
	for _, child in children do
		if child.state ~= "done" then
			undone, first = undone + 1, first or child
		end
	end
	if first then
		error(`{undone} of {#specs} {what} are not done; {first.name} is {first.state}: {first.error or first.question}`, 0)
	end
	return children
end

-- Every group but the last has at least two members, so each stage is smaller than the one before.
local function group(children: { Child }, room: number): { { string } }
	local groups: { { string } }, used = { {} }, 0
	for _, child in children do
		if used + child.size + WRAPPING > room and #groups[#groups] > 1 then
			groups[#groups + 1] = {}
			used = 0
		end
		table.insert(groups[#groups], child.name)
		used += child.size + WRAPPING
	end
	return groups
end

function run(task: Task): string
	local job: Job = eva.json.decode(task.input)
	if #job.items == 0 then
		return ""
	end
	local specs = {} :: { any }
	for index, item in job.items do
		table.insert(specs, { name = tostring(index - 1), input = item })
	end
	job.each.input = job.input
	local children = runAll(specs, "items", job.each)
	if not job.reduce then
		return `{#children} items are done`
	end

	-- Answers may fill half of the window, at three bytes a token.
	local room, stage = math.min(eva.window() * 1.5, 400000), 1
	while true do
		local groups, steps = group(children, room), {}
		local note = if #groups > 1 then PART elseif stage > 1 then COMBINE else ""
		for index, names in groups do
			local name = if #groups > 1 then `reduce-{stage}-{index}` else "reduce"
			table.insert(steps, { name = name, input = `{job.reduce}{note}`, after = names, on = "local" } :: Spec)
		end
		children, stage = runAll(steps, "steps of the reduce", nil), stage + 1
		if #groups == 1 then
			return eva.spawn({ { name = "reduce", on = "local" } })[1].result or ""
		end
	end
end
