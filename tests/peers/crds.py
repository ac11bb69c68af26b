"""Provides the CRDs without which the real programs don't start."""

from hyperfed_sandbox.standin.crds import _crd, crd_files, kubeflow_crds, read_crds, volcano_crds


def member_crds(folder, *, training_operator, mpi_operator):
    """Ours, each replaced by the one of its name in `folder`/crds."""
    watched = [
        _crd("nodeinfo.volcano.sh/v1alpha1", "Numatopology", [], {}, scope="Cluster"),
    ]
    watched[0]["metadata"]["name"] = "numatopologies.nodeinfo.volcano.sh"
    watched[0]["spec"]["names"]["plural"] = "numatopologies"
    crds = _by_name(volcano_crds() + watched + (kubeflow_crds() if training_operator else []))
    if mpi_operator:
        crds["mpijobs.kubeflow.org"] = _crd("kubeflow.org/v2beta1", "MPIJob", [], {}, status=True)
    theirs = read_crds(crd_files(folder / "crds")) if (folder / "crds").exists() else []
    # The two operators' MPIJobs share a name, and differ in their version.
    fitting = [crd for crd in theirs if _versions(crds.get(_name(crd))) & _versions(crd)]
    return list((crds | _by_name(fitting)).values())


def _name(crd):
    return crd["metadata"]["name"]


def _by_name(crds):
    return {_name(crd): crd for crd in crds}


def _versions(crd):
    return {version["name"] for version in crd["spec"]["versions"]} if crd else set()
