--!strict
-- Runs one schedule. It is built into eva, which calls it for each .json file, each with a state of its own.
-- A slot is claimed when `check` returns, as eva saves the state and the task in one record.

type Slot = { at: number, text: string }
type Tick = {
	name: string,
	words: string,
	enabled: boolean,
	once: boolean,
	max_delay: number?,
	task: { [string]: any },
	now: Slot,
	last: Slot?,
	next: Slot?,
	open_tasks: number,
	by_hand: boolean?,
}

local DAY, MOST_RECALLED = 86400, 8000

local function taskFor(tick: Tick, slot: Slot, deadline: number?): Spec
	local task, done = table.clone(tick.task), eva.state.done
	local before = if done then `Its last finished run, for {done.time}, answered:]\n{done.answer}` else "None has finished before.]"
	task.input ..= `\n\n[eva: this is the run of the schedule "{tick.name}" for {slot.text}. {before}`
	task.deadline = deadline
	eva.state.last = { time = slot.text, state = "running" }
	return task
end

local function miss(tick: Tick, from: Slot, why: string)
	eva.log(`missed its run for {from.text}: {why}`)
	eva.emit("/schedule/missed", { name = tick.name, time = from.text, reason = why })
	eva.state.last = { time = from.text, state = "missed" }
end

function check(tick: Tick): Spec?
	local state, now = eva.state, tick.now.at
	if tick.by_hand then
		return taskFor(tick, tick.now, nil)
	end
	local words = if tick.enabled then tick.words else nil
	if state.words ~= words then
		local last = tick.last
		local justPast = tick.once and last and now - last.at <= (tick.max_delay or 0)
		local first = (if justPast then last else tick.next or last) :: Slot
		state.words, state.due = words, if words and first.at ~= state.claimed then first else nil
	end
	if state.due and tick.next and state.due.at > tick.next.at + 2 * DAY then
		state.due = tick.next -- The clock had been set far ahead.
	end
	local due: Slot? = state.due
	if not due or now < due.at then
		eva.wake(due and due.at)
		return nil
	elseif tick.open_tasks > 0 then
		return nil -- `on_done` wakes it again.
	end

	local slot, following = if tick.once then due else tick.last or due, if tick.once then nil else tick.next
	local delay = tick.max_delay or math.min(if tick.next then tick.next.at - slot.at else DAY, DAY)
	local deadline = slot.at + math.max(delay, 1)
	state.claimed, state.due = slot.at, following
	eva.wake(following and following.at)
	if due.at < slot.at then
		miss(tick, due, `it is past, as are any others before {slot.text}`)
	end
	if now > deadline then
		miss(tick, slot, "it is later than max_delay allows")
		return nil
	end
	return taskFor(tick, slot, deadline)
end

function on_done(ending: Ending)
	local last = eva.state.last
	last.state, last.dir = ending.state, ending.dir
	if ending.state == "done" then
		local answer = ending.result or ""
		local cut = utf8.offset(answer, MOST_RECALLED + 1)
		eva.state.done = { time = last.time, answer = if cut then answer:sub(1, cut - 1) else answer }
	elseif ending.state == "missed" then
		miss(ending.event, { at = 0, text = last.time }, "it could not start within max_delay")
	end
	eva.wake(eva.now())
end
