"""Holds what released versions wrote, in a folder for each commit. Never change or regenerate it.

The keys and tokens in these folders were made for the tests, and open nothing else.

    pki/           the hub's key folder, after one rotation
    store.json     every key of its etcd, with the value in base64
    hub.backup     `hyperfed backup` of that store
    objects.json   what that hub's API showed of it
    tokens.json    clients' tokens, a join token, and a credential that doesn't expire
    deployment.json  a Deployment as a user's definition made it, with its key and its digest
    east/, west/   the state folders of two agents
"""
