TOPICS = "/deploy/**"

function check()
	eva.state.heard = (eva.state.heard or 0) + 1
	eva.call("write", { path = "heard.txt", content = tostring(eva.state.heard) })
end
