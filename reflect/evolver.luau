-- Has the evolver read the latest verified runs. With none, or within its caps, it calls no model.
INTERVAL = "1h"

function check()
	local outcome = eva.evolve()
	if outcome.state == "failed" then
		error(outcome.reason or "the evolver's task failed")
	elseif outcome.proposal then
		eva.log(`the proposal {outcome.proposal.id} is {outcome.proposal.state}`)
	end
end
