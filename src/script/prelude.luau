--!strict
-- Builds a script's globals. `host` is the only way out, and no script sees it.
local host: (string, ...any) -> (boolean, any), names: { string }, modules: { [string]: () -> any }, globals: any = ...

-- Errors are raised here, so that scripts catch plain strings that name their own line.
local function bind(name: string): (...any) -> any
	return function(...: any): any
		local ok, value = host(name, ...)
		if not ok then
			error(value, 2)
		end
		return value
	end
end

local eva: any = { json = { encode = bind("encode"), decode = bind("decode") } }
for _, name in names do
	eva[name] = bind(name)
end
local log = eva.log
function eva.log(...: any)
	local words = table.pack(...)
	for at = 1, words.n do
		words[at] = tostring(words[at])
	end
	log(table.concat(words, "\t"))
end

-- The clock comes from the host, which gives a resumed script the same readings.
local now, time, date = eva.now, os.time, os.date :: any
globals.os = {
	clock = now,
	difftime = os.difftime,
	time = function(fields: any): number
		return if fields then time(fields) else math.floor(now())
	end,
	date = function(format: string?, at: number?): any
		return date(format or "%c", at or math.floor(now()))
	end,
}

local loaded: { [string]: any } = {}
function globals.require(name: string): any
	if loaded[name] == nil then
		local module = modules[name]
			or error(`no module "{name}": require takes the quoted name of a file beside the script`, 2)
		loaded[name] = module() or true
	end
	return loaded[name]
end

globals.eva, globals.print = eva, eva.log
globals.loadstring, globals.getfenv, globals.setfenv = nil, nil, nil
