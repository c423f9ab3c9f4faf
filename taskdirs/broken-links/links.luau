--!strict
-- Reports the broken relative links in the Markdown files that the task's pattern matches.
-- The root shares the files out, and each child, which is this same script, checks a list of them.

type Link = { line: number, target: string }
type Page = { links: { Link }, anchors: { [string]: boolean } }
type Findings = { links: number, broken: { string } }

local CHILDREN = 4

-- The anchor that GitHub gives a heading.
local function slug(heading: string): string
	local words = heading:lower():gsub("%]%b()", ""):gsub("[^%w%s_%-\128-\255]", "")
	return (words:gsub("%s", "-"))
end

local function parse(text: string): Page
	local page: Page = { links = {}, anchors = {} }
	local fenced = false
	for number, line in text:gsub("\r\n", "\n"):split("\n") do
		if line:match("^%s*```") or line:match("^%s*~~~") then
			fenced = not fenced
		elseif not fenced then
			local heading = line:match("^#+%s+(.-)%s*$")
			if heading then
				local anchor, repeats = slug(heading), 0
				while page.anchors[anchor] do
					repeats += 1
					anchor = `{slug(heading)}-{repeats}`
				end
				page.anchors[anchor] = true
			end
			-- A reference's definition is rewritten as an inline link, so that one pattern finds both.
			local prose = line:gsub("`[^`]*`", ""):gsub("^%s*%[[^%^%]][^%]]*%]:%s*(.*)", "](%1)")
			for inside in prose:gmatch("%](%b())") do
				local target = inside and (inside:match("^%(<(.-)>") or inside:match("^%(%s*(%S+).*%)$"))
				if target and not target:match("^%a[%w+.-]*:") and not target:match("^//") then
					table.insert(page.links, { line = number, target = target })
				end
			end
		end
	end
	return page
end

local pages: { [string]: Page } = {}
local function load(path: string): Page
	pages[path] = pages[path] or parse(eva.call("read", { path = path }))
	return pages[path]
end

local function unescape(text: string): string
	return (text:gsub("%%(%x%x)", function(hex: string): string
		return string.char(tonumber(hex, 16) or 0)
	end))
end

local function fault(from: string, target: string): string?
	local file, anchor = unescape(target:match("^[^#?]*") or ""), target:match("#(.+)")
	local folder = if file:match("^/") then "." else from:match("^.*/") or ""
	local path = if file == "" then from else folder .. file
	-- Wildcards in the name stand for themselves.
	local _, found = pcall(eva.glob, (path:gsub("[%*%?%[{}]", "[%0]")))
	if type(found) ~= "table" or #found == 0 then
		return "no such file"
	end
	local missing = anchor and path:match("%.md$") and not load(path).anchors[unescape(anchor):lower()]
	return if missing then "no such heading" else nil
end

local function check(files: { string }): Findings
	local findings: Findings = { links = 0, broken = {} }
	for _, file in files do
		for _, link in load(file).links do
			findings.links += 1
			local problem = fault(file, link.target)
			if problem then
				table.insert(findings.broken, `{file}:{link.line}: {link.target}: {problem}`)
			end
		end
	end
	return findings
end

function run(task: Task): string | Findings
	if task.input:match('^%["') then
		return check(eva.json.decode(task.input))
	end
	local files, specs = eva.glob(task.input), {}
	local share = math.ceil(#files / CHILDREN)
	for first = 1, #files, math.max(share, 1) do
		local part = table.move(files, first, math.min(first + share - 1, #files), 1, {})
		table.insert(specs, { agent = "links.luau", input = eva.json.encode(part) })
	end
	local report, links = {}, 0
	for _, child in eva.spawn(specs) do
		local findings: Findings = eva.json.decode(child.result or error(`{child.name}: {child.error}`))
		table.move(findings.broken, 1, #findings.broken, #report + 1, report)
		links += findings.links
	end
	table.insert(report, `{#report} of {links} links in {#files} files are broken`)
	return table.concat(report, "\n")
end
