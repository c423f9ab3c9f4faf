--!strict
-- `--agent plan`: turns a goal into a checked plan, runs it, and plans again for what failed.

type Step = { name: string, input: string, after: { string }, done_when: { string } }
type Packet = { intent: string, constraints: { string }, risk: string, tasks: { Step } }

local MOST_PLANS = 3
local TEXT = { type = "string", minLength = 1 }
local TEXTS = { type = "array", items = TEXT }

local function object(properties: { [string]: any }): any
	local required = {}
	for name in properties do
		table.insert(required, name)
	end
	table.sort(required)
	return { type = "object", properties = properties, required = required, additionalProperties = false }
end

-- A plan that mends a failure must show that it worked.
local function schema(mends: boolean): any
	local step = object({
		name = { type = "string", pattern = "^[A-Za-z0-9_-]{1,60}$" },
		input = TEXT,
		after = TEXTS,
		done_when = { type = "array", items = TEXT, minItems = if mends then 1 else 0 },
	})
	return object({
		intent = TEXT,
		constraints = TEXTS,
		risk = { enum = { "low", "medium", "high" } },
		tasks = { type = "array", minItems = 1, maxItems = 20, items = step },
	})
end

local BRIEF = [[Plan how to reach the goal below. Look at the workspace as needed, but do none of the work.
Use as few tasks as will do. Each is run by an agent that sees only the intent, the constraints, its own input, and the
answers of the tasks named in its `after`. Tasks with no order between them run at once, so must not edit the same file.
`done_when` lists bash commands, run in the workspace, that succeed only if that task really worked.
The risk is high if the plan destroys data, cannot be undone, or reaches other people.

Goal:
]]

-- Runs children, and takes their questions to this task's caller.
local function runAll(specs: { Spec }): { Child }
	local children = eva.spawn(specs)
	for _, child in children do
		if child.question then
			local reply = eva.call("ask", { question = `{child.name} asks: {child.question}` })
			eva.spawn({ { name = child.name, reply = reply } })
			return runAll(specs)
		end
	end
	return children
end

local function makePlan(name: string, goal: string, history: string): Packet
	local input = `{BRIEF}{goal}{history}`
	local spec: Spec = { name = name, input = input, policy = "read-only", output_schema = schema(history ~= "") }
	local planner = runAll({ spec })[1]
	return eva.json.decode(planner.result or error(`the planner is {planner.state}: {planner.error}`, 0))
end

local function specsOf(packet: Packet, prefix: string): { Spec }
	local specs: { Spec } = {}
	local context = `\n\nThis is one step towards: {packet.intent}`
	if #packet.constraints > 0 then
		context ..= `\nConstraints:\n- {table.concat(packet.constraints, "\n- ")}`
	end
	for _, step in packet.tasks do
		local after = table.clone(step.after)
		for at, name in after do
			after[at] = prefix .. name
		end
		specs[#specs + 1] =
			{ name = prefix .. step.name, input = step.input .. context, after = after, done_when = step.done_when }
	end
	return specs
end

function run(task: Task): string
	local history, answers = "", {} :: { string }
	for attempt = 1, MOST_PLANS do
		local prefix = if task.round > 1 then `{task.round}-{attempt}-` else `{attempt}-`
		local packet = makePlan(`plan.{prefix:sub(1, -2)}`, task.input, history)
		if packet.risk == "high" then
			eva.call("ask", { question = `run this plan of high risk: {eva.json.encode(packet)}`, approval = true })
		end
		local accepted, children = pcall(runAll, specsOf(packet, prefix))
		local report, complete = {} :: { string }, accepted
		for _, child in (if accepted then children else {}) :: { Child } do
			-- No other plan would help, and the next run takes the child up again.
			if child.state == "stopped" or child.state == "over_budget" then
				error(`{child.name} is {child.state}: {child.error}`, 0)
			end
			table.insert(report, `## {child.name}: {child.state}\n{child.result or child.error}`)
			if child.result then
				table.insert(answers, report[#report])
			end
			complete = complete and child.state == "done"
		end
		if complete then
			return table.concat(answers, "\n\n")
		end
		local outcome = if accepted then table.concat(report, "\n\n") else tostring(children)
		history ..= `\n\nThis plan did not reach the goal. Keep what is done and its constraints, plan for the rest, and `
			.. `keep each failed check unless it was itself wrong.\n{eva.json.encode(packet)}\n{outcome}`
	end
	error(`the goal was not reached in {MOST_PLANS} plans.{history}`, 0)
end
