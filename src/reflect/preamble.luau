--!strict
-- Runs before a trigger's script. It keeps `eva.state` as one table, and hands eva a copy that JSON can hold.

local globals: any = ...
local api = globals.eva
local SETTINGS = { "INTERVAL", "WATCH", "TAIL", "TOPICS", "SETTLE", "ONCE", "PRIORITY", "WORKSPACE", "POLICY" }

-- JSON's keys are strings, so a number that is a key gets a mark, and comes back as a number.
local function pack(value: any, depth: number): any
	if type(value) ~= "table" then
		return value
	elseif depth > 50 then
		error("eva.state holds itself, or is nested too deeply", 0)
	end
	local count, isList = 0, true
	for key in pairs(value) do
		count += 1
		isList = isList and key == count
		if type(key) ~= "string" and type(key) ~= "number" then
			error(`a key in eva.state is a {type(key)}, and must be a string or a number`, 0)
		end
	end
	local copy: any = {}
	for key: any, member in pairs(value) do
		local marked = not isList and (type(key) == "number" or string.sub(key :: string, 1, 1) == "#")
		copy[if marked then `#{key}` else key] = pack(member, depth + 1)
	end
	return copy
end

-- A script may hold on to any table in its state, so each is filled in place.
local function restore(target: any, saved: any, filled: { [any]: boolean }): any
	local before = table.clone(target)
	filled[target] = true
	table.clear(target)
	for key: any, member in pairs(saved) do
		local bare = type(key) == "string" and string.match(key, "^#(.*)")
		local name: any = if bare then tonumber(bare) or bare else key
		local had = before[name]
		local place = if type(had) == "table" and not filled[had] then had else {}
		target[name] = if type(member) == "table" then restore(place, member, filled) else member
	end
	return target
end

api.state = restore({}, api.saved() or {}, {})
api.saved = nil

function globals.__declare(): any
	local declared: any = { state = pack(api.state, 0), settings = {}, callbacks = {} }
	for _, name in SETTINGS do
		declared.settings[name] = globals[name]
	end
	for _, name in { "check", "on_done", "on_dead" } do
		declared.callbacks[name] = if type(globals[name]) == "function" then true else nil
	end
	return declared
end

function globals.__call(request: { name: string, argument: any, state: any }): any
	if request.state then
		restore(api.state, request.state, {})
	end
	local value, why = globals[request.name](request.argument)
	if not value and type(why) == "string" then
		error(why, 0)
	end
	return { value = if request.name == "check" then value else nil, state = pack(api.state, 0) }
end
