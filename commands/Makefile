# `sam build` calls this to pack the Commands layer, which Lambda unpacks in /opt.
build-Commands:
	cp -R bin "$(ARTIFACTS_DIR)"
	chmod -R a+rx "$(ARTIFACTS_DIR)/bin"
