# A template, because Helm never upgrades what is in a chart's crds/ folder. It is plain YAML all the
# same, so that kubectl can apply it through the link in the repository's crds/.
# {{ if not (has "false" (list (toString .Values.installCRD) (toString .Values.enabled))) }}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: trainingjobs.gradkeel.io
  annotations:
    # Deleting the CRD would delete every job.
    helm.sh/resource-policy: keep
spec:
  group: gradkeel.io
  scope: Namespaced
  names:
    kind: TrainingJob
    plural: trainingjobs
    singular: trainingjob
    shortNames: [tj]
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources:
        status: {}
      additionalPrinterColumns:
        - {name: Phase, type: string, jsonPath: .status.phase}
        - {name: World Size, type: integer, jsonPath: .status.worldSize}
        - {name: Restarts, type: integer, jsonPath: .status.restarts}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Progress, type: string, jsonPath: .status.progress.done}
        - {name: Time Left, type: string, jsonPath: .status.progress.timeLeft}
        - {name: In Line, type: integer, jsonPath: .status.queue.position, priority: 1}
        - {name: Message, type: string, jsonPath: .status.message, priority: 1}
      schema:
        openAPIV3Schema:
          description: A distributed training job, run as one pod per worker.
          type: object
          required: [spec]
          x-kubernetes-validations:
            # The rules of the spec allow edits once suspend is true. They cannot see whether the operator has ended the
            # attempt yet, so until then this one holds the same fields still. Optional values are compared in lists, since
            # the cost of comparing them alone is estimated to be over the budget.
            - rule: >-
                !oldSelf.spec.?suspend.orValue(false) || oldSelf.?status.?phase.orValue('Suspended') == 'Suspended' ||
                has(self.spec.template) == has(oldSelf.spec.template) &&
                (!has(self.spec.template) || self.spec.template == oldSelf.spec.template) &&
                has(self.spec.sidecar) == has(oldSelf.spec.sidecar) &&
                (!has(self.spec.sidecar) || self.spec.sidecar == oldSelf.spec.sidecar) &&
                has(self.spec.code) == has(oldSelf.spec.code) &&
                (!has(self.spec.code) || self.spec.code == oldSelf.spec.code) &&
                [self.spec.?launch] == [oldSelf.spec.?launch] &&
                [self.spec.?gpuVisibility] == [oldSelf.spec.?gpuVisibility] &&
                self.spec.aggregation == oldSelf.spec.aggregation &&
                [self.spec.?encryption] == [oldSelf.spec.?encryption] &&
                [self.spec.?masterPort] == [oldSelf.spec.?masterPort] &&
                [self.spec.?restartStrategy] == [oldSelf.spec.?restartStrategy] &&
                [self.spec.?warmStandby] == [oldSelf.spec.?warmStandby] &&
                [self.spec.?backoffLimit] == [oldSelf.spec.?backoffLimit] &&
                [self.spec.?fatalExitCodes] == [oldSelf.spec.?fatalExitCodes] &&
                has(self.spec.workers) &&
                self.spec.workers.map(w, w.?gpus) == oldSelf.spec.workers.map(w, w.?gpus) &&
                self.spec.workers.map(w, w.?gpuCount) == oldSelf.spec.workers.map(w, w.?gpuCount) &&
                self.spec.workers.map(w, w.?cpuRanks) == oldSelf.spec.workers.map(w, w.?cpuRanks) &&
                self.spec.workers.map(w, w.?node) == oldSelf.spec.workers.map(w, w.?node) &&
                self.spec.workers.map(w, w.?minReplicas) == oldSelf.spec.workers.map(w, w.?minReplicas) &&
                self.spec.workers.map(w, w.?resources) == oldSelf.spec.workers.map(w, w.?resources) &&
                self.spec.workers.map(w, w.?replicas.orValue(1)) ==
                oldSelf.spec.workers.map(w, w.?replicas.orValue(1))
              fieldPath: .spec
              messageExpression: >-
                oldSelf.status.phase in ['Succeeded', 'Failed'] ?
                'cannot be changed, since the job has finished; delete it and apply it again' :
                'cannot be changed until the operator has suspended the job; use kubectl wait --for=condition=Suspended'
          properties:
            spec:
              type: object
              # Rules in place of `required` and `minimum`, so that each refusal can give its remedy.
              x-kubernetes-validations:
                # One rule for each field that only a suspended job can change, so that the refusal names it.
                - rule: >-
                    oldSelf.?suspend.orValue(false) || has(self.template) == has(oldSelf.template) &&
                    (!has(self.template) || self.template == oldSelf.template)
                  fieldPath: .template
                  message: &fixed >-
                    cannot be changed unless the job is suspended; suspend it first, or delete it and apply it again
                - rule: >-
                    oldSelf.?suspend.orValue(false) || has(self.sidecar) == has(oldSelf.sidecar) &&
                    (!has(self.sidecar) || self.sidecar == oldSelf.sidecar)
                  fieldPath: .sidecar
                  message: *fixed
                - rule: >-
                    oldSelf.?suspend.orValue(false) || has(self.code) == has(oldSelf.code) &&
                    (!has(self.code) || self.code == oldSelf.code)
                  fieldPath: .code
                  message: *fixed
                - rule: >-
                    oldSelf.?suspend.orValue(false) ||
                    [self.?launch.orValue('perRank')] == [oldSelf.?launch.orValue('perRank')]
                  fieldPath: .launch
                  message: *fixed
                - rule: >-
                    oldSelf.?suspend.orValue(false) ||
                    [self.?gpuVisibility.orValue('pod')] == [oldSelf.?gpuVisibility.orValue('pod')]
                  fieldPath: .gpuVisibility
                  message: *fixed
                - rule: >-
                    oldSelf.?suspend.orValue(false) ||
                    [self.aggregation.?mode.orValue('sidecar')] == [oldSelf.aggregation.?mode.orValue('sidecar')]
                  fieldPath: .aggregation.mode
                  message: *fixed
                - rule: >-
                    oldSelf.?suspend.orValue(false) ||
                    self.aggregation.?intercept.orValue(false) == oldSelf.aggregation.?intercept.orValue(false)
                  fieldPath: .aggregation.intercept
                  message: *fixed
                - rule: >-
                    oldSelf.?suspend.orValue(false) ||
                    self.aggregation.?watch.orValue(true) == oldSelf.aggregation.?watch.orValue(true)
                  fieldPath: .aggregation.watch
                  message: *fixed
                - rule: >-
                    oldSelf.?suspend.orValue(false) ||
                    self.aggregation.?mps.orValue(false) == oldSelf.aggregation.?mps.orValue(false)
                  fieldPath: .aggregation.mps
                  message: *fixed
                - rule: >-
                    oldSelf.?suspend.orValue(false) ||
                    has(self.aggregation.placement) == has(oldSelf.aggregation.placement) &&
                    (!has(self.aggregation.placement) || self.aggregation.placement == oldSelf.aggregation.placement)
                  fieldPath: .aggregation.placement
                  message: *fixed
                - rule: >-
                    oldSelf.?suspend.orValue(false) || (self.aggregation.?compression.orValue('') == 'bfloat16') ==
                    (oldSelf.aggregation.?compression.orValue('') == 'bfloat16')
                  fieldPath: .aggregation.compression
                  message: *fixed
                - rule: >-
                    oldSelf.?suspend.orValue(false) ||
                    (self.?encryption.orValue('') == 'tls') == (oldSelf.?encryption.orValue('') == 'tls')
                  fieldPath: .encryption
                  message: *fixed
                - rule: >-
                    oldSelf.?suspend.orValue(false) ||
                    self.?masterPort.orValue(29500) == oldSelf.?masterPort.orValue(29500)
                  fieldPath: .masterPort
                  message: *fixed
                - rule: >-
                    oldSelf.?suspend.orValue(false) || (self.?restartStrategy.orValue('') == 'InPlace') ==
                    (oldSelf.?restartStrategy.orValue('') == 'InPlace')
                  fieldPath: .restartStrategy
                  message: *fixed
                - rule: >-
                    oldSelf.?suspend.orValue(false) ||
                    self.?warmStandby.orValue(true) == oldSelf.?warmStandby.orValue(true)
                  fieldPath: .warmStandby
                  message: *fixed
                - rule: >-
                    oldSelf.?suspend.orValue(false) || self.?backoffLimit.orValue(3) == oldSelf.?backoffLimit.orValue(3)
                  fieldPath: .backoffLimit
                  message: *fixed
                - rule: >-
                    oldSelf.?suspend.orValue(false) || has(self.fatalExitCodes) == has(oldSelf.fatalExitCodes) &&
                    (!has(self.fatalExitCodes) || self.fatalExitCodes == oldSelf.fatalExitCodes)
                  fieldPath: .fatalExitCodes
                  message: *fixed
                # A rule on an entry cannot see what that entry was before, so these compare the whole list.
                - rule: >-
                    oldSelf.?suspend.orValue(false) || !has(self.workers) ||
                    size(self.workers) == size(oldSelf.workers)
                  fieldPath: .workers
                  message: >-
                    the number of entries cannot be changed
                    unless the job is suspended; suspend it first, or delete it and apply it again
                - rule: >-
                    oldSelf.?suspend.orValue(false) || !has(self.workers) ||
                    size(self.workers) != size(oldSelf.workers) ||
                    self.workers.map(w, w.?gpus) == oldSelf.workers.map(w, w.?gpus)
                  fieldPath: .workers
                  message: >-
                    gpus cannot be changed
                    unless the job is suspended; suspend it first, or delete it and apply it again
                - rule: >-
                    oldSelf.?suspend.orValue(false) || !has(self.workers) ||
                    size(self.workers) != size(oldSelf.workers) ||
                    self.workers.map(w, w.?gpuCount) == oldSelf.workers.map(w, w.?gpuCount)
                  fieldPath: .workers
                  message: >-
                    gpuCount cannot be changed
                    unless the job is suspended; suspend it first, or delete it and apply it again
                - rule: >-
                    oldSelf.?suspend.orValue(false) || !has(self.workers) ||
                    size(self.workers) != size(oldSelf.workers) ||
                    self.workers.map(w, w.?cpuRanks) == oldSelf.workers.map(w, w.?cpuRanks)
                  fieldPath: .workers
                  message: >-
                    cpuRanks cannot be changed
                    unless the job is suspended; suspend it first, or delete it and apply it again
                - rule: >-
                    oldSelf.?suspend.orValue(false) || !has(self.workers) ||
                    size(self.workers) != size(oldSelf.workers) ||
                    self.workers.map(w, w.?node) == oldSelf.workers.map(w, w.?node)
                  fieldPath: .workers
                  message: >-
                    node cannot be changed
                    unless the job is suspended; suspend it first, or delete it and apply it again
                - rule: >-
                    oldSelf.?suspend.orValue(false) || !has(self.workers) ||
                    size(self.workers) != size(oldSelf.workers) ||
                    self.workers.map(w, w.?minReplicas) == oldSelf.workers.map(w, w.?minReplicas)
                  fieldPath: .workers
                  message: >-
                    minReplicas cannot be changed
                    unless the job is suspended; suspend it first, or delete it and apply it again
                - rule: >-
                    oldSelf.?suspend.orValue(false) || !has(self.workers) ||
                    size(self.workers) != size(oldSelf.workers) ||
                    self.workers.map(w, w.?resources) == oldSelf.workers.map(w, w.?resources)
                  fieldPath: .workers
                  message: >-
                    resources cannot be changed
                    unless the job is suspended; suspend it first, or delete it and apply it again
                - rule: >-
                    oldSelf.?suspend.orValue(false) || !has(self.workers) ||
                    self.workers.map(w, has(w.minReplicas)) != oldSelf.workers.map(w, has(w.minReplicas)) ||
                    self.workers.map(w, has(w.minReplicas) ? 0 : w.?replicas.orValue(1)) ==
                    oldSelf.workers.map(w, has(w.minReplicas) ? 0 : w.?replicas.orValue(1))
                  fieldPath: .workers
                  message: >-
                    replicas cannot be changed on an entry without minReplicas
                    unless the job is suspended; suspend it first, or delete it and apply it again
                # A pod keeps the limits that it was made with, and under InPlace it outlives its attempts.
                - rule: >-
                    self.?restartStrategy.orValue('') != 'InPlace' || self.?suspend.orValue(false) ||
                    oldSelf.?suspend.orValue(false) ||
                    self.?hangTimeoutSeconds.orValue(0) == oldSelf.?hangTimeoutSeconds.orValue(0)
                  fieldPath: .hangTimeoutSeconds
                  message: &while-running >-
                    cannot be changed while a job that restarts in place has pods; suspend it, change this, and resume it
                - rule: >-
                    self.?restartStrategy.orValue('') != 'InPlace' || self.?suspend.orValue(false) ||
                    oldSelf.?suspend.orValue(false) ||
                    self.?stallTimeoutSeconds.orValue(0) == oldSelf.?stallTimeoutSeconds.orValue(0)
                  fieldPath: .stallTimeoutSeconds
                  message: *while-running
                - rule: has(self.workers) && size(self.workers) > 0
                  fieldPath: .workers
                  message: "a job needs at least one worker; add one, such as {cpuRanks: 2}"
                - rule: >-
                    has(self.template) && has(self.template.spec) && has(self.template.spec.containers) &&
                    size(self.template.spec.containers) > 0
                  fieldPath: .template.spec.containers
                  message: a job needs a trainer; add a container with an image and a command
                - rule: self.?gpuVisibility.orValue('') != 'own' || self.?launch.orValue('') != 'perPod'
                  fieldPath: .gpuVisibility
                  message: "own needs launch: perRank, since under perPod the command starts the ranks"
                - rule: >-
                    !self.aggregation.?mps.orValue(false) || !has(self.workers) ||
                    self.workers.exists(w, !has(w.cpuRanks))
                  fieldPath: .aggregation.mps
                  message: no worker has GPUs; remove it, or give a worker gpus or gpuCount
                - rule: >-
                    !self.aggregation.?mps.orValue(false) || !has(self.sidecar) ||
                    (self.sidecar.?container.orValue('') != 'own' && !has(self.sidecar.securityContext))
                  fieldPath: .aggregation.mps
                  message: >-
                    needs the sidecar in the trainer's container, as the same user; remove sidecar.container and
                    sidecar.securityContext
                - rule: >-
                    self.?restartStrategy.orValue('') == 'InPlace' || !has(self.workers) ||
                    self.workers.all(w, !has(w.minReplicas))
                  fieldPath: .workers
                  message: "minReplicas needs restartStrategy: InPlace; set that, or remove minReplicas"
                - rule: >-
                    self.?restartStrategy.orValue('') != 'InPlace' || !has(self.workers) ||
                    self.workers.map(w, w.?replicas.orValue(1)).sum() <= 2048
                  fieldPath: .workers
                  message: >-
                    a job that restarts in place has at most 2048 pods; give each more ranks, or use
                    restartStrategy: Recreate
                # Each of these compares with the smallest world size, which CEL cannot name once for all.
                - rule: >-
                    !has(self.workers) || !has(self.aggregation.placement) ||
                    !has(self.aggregation.placement.ranks) || size(self.aggregation.placement.ranks) == 0 ||
                    self.aggregation.placement.ranks.max() <
                    self.workers.map(w, w.?minReplicas.orValue(w.?replicas.orValue(1)) * (has(w.gpus) ? size(w.gpus) :
                    has(w.gpuCount) ? w.gpuCount : has(w.cpuRanks) ? w.cpuRanks : 0)).sum()
                  fieldPath: .aggregation.placement.ranks
                  messageExpression: &no-such-rank >-
                    self.workers.exists(w, has(w.minReplicas)) ?
                    'names a rank beyond the smallest size that minReplicas allows; use the ranks that exist at that size' :
                    'names a rank beyond the world size; use the ranks that exist, counted from 0'
                - rule: >-
                    !has(self.workers) || !has(self.aggregation.placement) ||
                    !has(self.aggregation.placement.exclude) || size(self.aggregation.placement.exclude) == 0 ||
                    self.aggregation.placement.exclude.max() <
                    self.workers.map(w, w.?minReplicas.orValue(w.?replicas.orValue(1)) * (has(w.gpus) ? size(w.gpus) :
                    has(w.gpuCount) ? w.gpuCount : has(w.cpuRanks) ? w.cpuRanks : 0)).sum()
                  fieldPath: .aggregation.placement.exclude
                  messageExpression: *no-such-rank
                - rule: >-
                    !has(self.workers) || !has(self.aggregation.placement) ||
                    !has(self.aggregation.placement.exclude) || size(self.aggregation.placement.exclude) == 0 ||
                    size(self.aggregation.placement.exclude) <
                    self.workers.map(w, w.?minReplicas.orValue(w.?replicas.orValue(1)) * (has(w.gpus) ? size(w.gpus) :
                    has(w.gpuCount) ? w.gpuCount : has(w.cpuRanks) ? w.cpuRanks : 0)).sum()
                  fieldPath: .aggregation.placement.exclude
                  messageExpression: >-
                    self.workers.exists(w, has(w.minReplicas)) ?
                    'names every rank of the smallest size that minReplicas allows; leave one to own the tensors' :
                    'names every rank; leave one to own the tensors'
                - rule: >-
                    !has(self.workers) || !has(self.aggregation.placement) ||
                    !has(self.aggregation.placement.reserved) || size(self.aggregation.placement.reserved) == 0 ||
                    self.aggregation.placement.reserved.map(rank, rank.matches('^[0-9]{1,5}$') ? int(rank) : 0).max() <
                    self.workers.map(w, w.?minReplicas.orValue(w.?replicas.orValue(1)) * (has(w.gpus) ? size(w.gpus) :
                    has(w.gpuCount) ? w.gpuCount : has(w.cpuRanks) ? w.cpuRanks : 0)).sum()
                  fieldPath: .aggregation.placement.reserved
                  messageExpression: *no-such-rank
              properties:
                workers:
                  description: >-
                    The job's pods, at least one. Ranks are numbered through them in this order. Each entry has
                    exactly one of gpus, gpuCount and cpuRanks.
                  type: array
                  maxItems: 1024
                  x-kubernetes-validations:
                    - rule: >-
                        self.map(w, w.?replicas.orValue(1) * (has(w.gpus) ? size(w.gpus) : has(w.gpuCount) ? w.gpuCount :
                        has(w.cpuRanks) ? w.cpuRanks : 0)).sum() <= 16384
                      message: a job has at most 16384 ranks; use fewer
                  items:
                    type: object
                    x-kubernetes-validations:
                      - rule: has(self.gpus) || has(self.gpuCount) || has(self.cpuRanks)
                        fieldPath: .cpuRanks
                        reason: FieldValueRequired
                        message: say how many ranks this worker runs, or give gpus or gpuCount
                      - rule: "(has(self.gpus) ? 1 : 0) + (has(self.gpuCount) ? 1 : 0) + (has(self.cpuRanks) ? 1 : 0) <= 1"
                        message: keep just one of gpus, gpuCount and cpuRanks
                      - rule: "!has(self.gpus) || self.?replicas.orValue(1) <= 1"
                        fieldPath: .replicas
                        message: pods cannot share the named GPUs; use gpuCount, or one worker for each pod
                      - rule: "!has(self.minReplicas) || !has(self.gpus)"
                        fieldPath: .minReplicas
                        message: a worker with named GPUs is always one pod; use gpuCount, or remove minReplicas
                      - rule: "!has(self.minReplicas) || has(self.gpus) || self.minReplicas <= self.?replicas.orValue(1)"
                        fieldPath: .minReplicas
                        message: is above replicas, which is the most pods that this worker has; lower it, or raise replicas
                      - rule: "!has(self.gpus) || has(self.node) || self.gpus.all(gpu, type(gpu) == string)"
                        fieldPath: .node
                        reason: FieldValueRequired
                        message: an index means nothing without its node; add the node, or name the GPUs by UUID
                    properties:
                      gpus:
                        description: >-
                          The GPUs to use, one rank on each, in rank order. Give up to 32 UUIDs, or indices as
                          nvidia-smi shows them. Indices need node.
                        type: array
                        maxItems: 32
                        # Rules do not run on a value of the wrong type. A list passes the second branch,
                        # and a number fails both, so its refusal quotes the first.
                        anyOf:
                          - enum: ["a list. Is this a count or an index? Write gpuCount: N for any N GPUs, or gpus: [N] for GPU N"]
                          - {minimum: 1, maximum: 0}
                        x-kubernetes-validations:
                          - rule: size(self) > 0
                            message: must list from 1 to 32 GPUs, such as [2, 3]
                        items:
                          x-kubernetes-int-or-string: true
                          x-kubernetes-validations:
                            # type() or startsWith() on a value of unknown length would exceed the cost budget.
                            - rule: "self >= 0 || (self > 'GPU-' && self < 'GPU.')"
                              message: is not a whole GPU; write an index without quotes, or a UUID as nvidia-smi -L shows it
                      gpuCount:
                        description: >-
                          The number of GPUs, from 1 to 32, with one rank on each. The cluster chooses them, all on
                          one node.
                        type: integer
                        format: int32
                        x-kubernetes-validations:
                          - rule: self >= 1 && self <= 32
                            message: must be from 1 to 32; say how many GPUs this worker uses
                      cpuRanks:
                        description: The number of ranks that run without a GPU, from 1 to 256.
                        type: integer
                        format: int32
                        x-kubernetes-validations:
                          - rule: self >= 1 && self <= 256
                            message: must be from 1 to 256; say how many ranks this worker runs
                      node:
                        description: The node to run on. By default, any.
                        type: string
                        maxLength: 253
                      replicas:
                        description: >-
                          The number of pods like this one. It cannot be above 1 with gpus. With minReplicas it is
                          the most, and it can be changed. By default, 1.
                        type: integer
                        format: int32
                        # No field inside a list may have a default here. kubectl compares a list whole, so it would
                        # find the job changed each time that its file is applied.
                        x-kubernetes-validations:
                          - rule: self >= 1 && self <= 16384
                            message: must be from 1 to 16384; leave it out for one pod
                      minReplicas:
                        description: >-
                          The job runs with any number of these pods from this to replicas. It needs restartStrategy
                          InPlace, and gpuCount or cpuRanks. By default, the job needs all the replicas.
                        type: integer
                        format: int32
                        x-kubernetes-validations:
                          - rule: self >= 1 && self <= 16384
                            message: must be from 1 to 16384; leave it out to need all the replicas
                      resources:
                        description: >-
                          The trainer's requests and limits in these pods. Each amount overrides the template's.
                        type: object
                        properties: &resources
                          requests: &quantities
                            type: object
                            additionalProperties:
                              x-kubernetes-preserve-unknown-fields: true
                          limits: *quantities
                template:
                  description: >-
                    An ordinary pod template, which is required. Its first container is the trainer, and needs a
                    command.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  properties:
                    spec:
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                      properties:
                        restartPolicy:
                          type: string
                          x-kubernetes-validations:
                            - rule: self == 'Never'
                              message: one pod cannot restart without the others; remove it, or set it to Never
                        containers:
                          type: array
                          x-kubernetes-validations:
                            - rule: size(self) == 0 || (has(self[0].command) && size(self[0].command) > 0)
                              reason: FieldValueRequired
                              message: >-
                                spec.template.spec.containers[0].command: the trainer needs one, since gradkeel
                                wraps it and cannot see the image's entrypoint; add one, such as [python, train.py].
                                To run what the image runs, get its Entrypoint and Cmd from `docker image inspect IMAGE`,
                                and write both as the command, in that order. If you give args, leave out the Cmd, and
                                if there is no Entrypoint either, rename args to command
                          items:
                            type: object
                            x-kubernetes-preserve-unknown-fields: true
                            required: [name]
                            properties:
                              name: {type: string}
                              image: {type: string}
                              command: {type: array, items: {type: string}}
                              args: {type: array, items: {type: string}}
                              workingDir: {type: string}
                              env:
                                type: array
                                items: &variable
                                  type: object
                                  x-kubernetes-preserve-unknown-fields: true
                                  required: [name]
                                  properties:
                                    name: {type: string}
                                    value: {type: string}
                code:
                  description: >-
                    Code that each pod unpacks into /gradkeel/code, where the trainer runs unless it has a workingDir.
                    gradkeel submit fills it in.
                  type: object
                  x-kubernetes-validations:
                    - rule: has(self.secrets) && size(self.secrets) >= 1 && size(self.secrets) <= 8
                      fieldPath: .secrets
                      message: must name from 1 to 8 Secrets; gradkeel submit fills it in
                  properties:
                    secrets:
                      description: >-
                        From 1 to 8 Secrets. Joined in this order, their keys named part are a .tar.gz in GNU tar's
                        format.
                      type: array
                      items: {type: string, minLength: 1, maxLength: 253}
                sidecar:
                  description: Settings of the sidecar's container. They override the chart's.
                  type: object
                  x-kubernetes-validations:
                    - rule: self.?container.orValue('') != 'trainer' || !has(self.securityContext)
                      fieldPath: .securityContext
                      message: the sidecar runs in the trainer's container; set it on the trainer
                  properties:
                    image:
                      description: The image of the sidecar, and of the launcher and library that it brings.
                      type: string
                      minLength: 1
                    container:
                      description: >-
                        Where a GPU worker's sidecar runs. In the trainer's container, its NCCL has the trainer's
                        network devices, plugins and privileges. By default, there if the trainer is set up for
                        RDMA or EFA.
                      type: string
                      enum: [own, trainer]
                    env:
                      description: >-
                        The sidecar's environment variables. It also gets the trainer's NCCL_*, FI_*, OFI_NCCL_* and
                        UCX_* ones.
                      type: array
                      items: *variable
                    resources:
                      description: >-
                        The sidecar's requests and limits. A Checkpointer's snapshots are charged to the sidecar's
                        memory: see docs/checkpoints.md#memory.
                      type: object
                      properties: *resources
                    volumeMounts:
                      description: The sidecar's mounts of the template's volumes.
                      type: array
                      items:
                        type: object
                        x-kubernetes-preserve-unknown-fields: true
                        required: [name, mountPath]
                        properties:
                          name: {type: string}
                          mountPath: {type: string}
                    securityContext:
                      description: The sidecar's security context.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                launch:
                  description: >-
                    perRank runs the command once for each rank. perPod runs it once in each pod, for torchrun.
                  type: string
                  enum: [perRank, perPod]
                  default: perRank
                gpuVisibility:
                  description: >-
                    With pod, a rank sees all its pod's GPUs. With own, it sees only its own, and LOCAL_RANK is 0.
                    own needs perRank.
                  type: string
                  enum: [pod, own]
                  default: pod
                aggregation:
                  description: How gradients are reduced, and whether the framework's own collectives are watched.
                  type: object
                  default: {}
                  x-kubernetes-validations:
                    - rule: self.?mode.orValue('') != 'none' || !has(self.intercept) || !self.intercept
                      fieldPath: .intercept
                      message: "with mode: none the framework reduces; remove it, or use mode: sidecar"
                    - rule: self.?mode.orValue('') != 'none' || !self.?mps.orValue(false)
                      fieldPath: .mps
                      message: "with mode: none the sidecar runs nothing on a GPU; remove it, or use mode: sidecar"
                  properties:
                    mode:
                      description: >-
                        With none, the script uses PyTorch's own backend. gradkeel still starts the ranks, assigns
                        their GPUs, watches their NCCL calls and reports the GPUs' memory.
                      type: string
                      enum: [sidecar, none]
                      default: sidecar
                    intercept:
                      description: >-
                        Serve a script's "nccl", "gloo" or default process groups through the sidecar, with no
                        change to the script. By default, false.
                      type: boolean
                    watch:
                      description: >-
                        Watch the NCCL calls that GPU ranks make themselves, in either mode, to name late and
                        disagreeing ranks and to count collectives. By default, true.
                      type: boolean
                    mps:
                      description: >-
                        Run the ranks and the sidecar under NVIDIA's Multi-Process Service (MPS), so that their
                        kernels can overlap. The job fails where it cannot have MPS. By default, false.
                      type: boolean
                    compression:
                      description: >-
                        With bfloat16, sums and means of float32 tensors in host memory cross between pods at half
                        size. They are rounded on the way, and every rank gets the same bits. By default, none.
                      type: string
                      enum: [none, bfloat16]
                    placement:
                      description: >-
                        Which ranks own KVStore values and BalancedOptimizer state, and so aggregate them. It
                        applies in either mode.
                      type: object
                      x-kubernetes-validations:
                        - rule: self.policy != 'pinned' || (has(self.ranks) && size(self.ranks) > 0)
                          fieldPath: .ranks
                          reason: FieldValueRequired
                          message: the policy pinned needs the ranks that own everything
                        - rule: self.policy == 'pinned' || !has(self.ranks) || size(self.ranks) == 0
                          fieldPath: .ranks
                          message: goes with the policy pinned; set that policy, or use exclude
                        # The sum of two sets is their union.
                        - rule: >-
                            !has(self.ranks) || !has(self.exclude) ||
                            size(self.ranks + self.exclude) == size(self.ranks) + size(self.exclude)
                          fieldPath: .exclude
                          message: a rank is both pinned and excluded; choose one
                      properties:
                        policy:
                          description: >-
                            balanced splits tensors to even out the ranks' memory. whole puts each tensor, largest
                            first, on the emptiest rank. pinned is like balanced, but uses only the ranks in ranks.
                          type: string
                          enum: [balanced, whole, pinned]
                          default: balanced
                        ranks:
                          description: The ranks that own everything. Only for the policy pinned, which requires it.
                          type: array
                          maxItems: 16384
                          x-kubernetes-list-type: set
                          items: &rank
                            type: integer
                            format: int32
                            x-kubernetes-validations:
                              - rule: self >= 0
                                message: is not a rank; write a whole number from 0, without quotes
                        exclude:
                          description: Ranks that own nothing. At least one rank must remain.
                          type: array
                          maxItems: 16384
                          x-kubernetes-list-type: set
                          items: *rank
                        reserved:
                          description: >-
                            Memory that ranks need for other things, so that they own less, such as {"0": 400Mi}. Up
                            to 1,024 entries.
                          type: object
                          maxProperties: 1024
                          x-kubernetes-validations:
                            - rule: self.all(rank, rank.matches('^[0-9]{1,5}$'))
                              message: 'each key must be one rank, as in {"0": 400Mi}'
                          additionalProperties:
                            x-kubernetes-int-or-string: true
                            # A rule on text of any length is over the cost budget. The refusal quotes the first branch.
                            anyOf:
                              - enum: ["a size, such as 400Mi or 1.5GB"]
                              - {minimum: 0, pattern: '^[0-9]+((\.[0-9]+)? ?[kKMGTP]i?)?B?$'}
                encryption:
                  description: >-
                    With tls, all that the sidecars send each other is encrypted, snapshots included. NCCL's and
                    PyTorch's own sockets are not. By default, none.
                  type: string
                  enum: [none, tls]
                masterPort:
                  description: >-
                    The port of PyTorch's rendezvous, on the first worker. It cannot be 9410 or 9411, which are the
                    sidecar's. With hostNetwork, 29500 is replaced by a port from the chart's hostPorts.
                  type: integer
                  format: int32
                  default: 29500
                  x-kubernetes-validations:
                    - rule: self >= 1 && self <= 65535
                      message: must be from 1 to 65535; leave it out for 29500
                    - rule: self != 9410 && self != 9411
                      message: the sidecar listens on 9410 and 9411; choose another port
                # A field gets its default from the chart or the operator, not from here. During an upgrade the operator
                # of the release before would find it in every job, and fail them all for an unknown field.
                restartStrategy:
                  description: >-
                    After a failure, Recreate replaces every pod. InPlace restarts the ranks inside their pods, and
                    replaces only a pod that is lost. InPlace allows up to 2,048 pods. By default, Recreate.
                  type: string
                  enum: [Recreate, InPlace]
                warmStandby:
                  description: >-
                    With InPlace, keep a Python process ready for each rank, with its packages imported. By default,
                    true.
                  type: boolean
                backoffLimit:
                  description: >-
                    How often the whole job restarts before it fails, up to 10,000. Evictions, deleted pods and lost
                    nodes do not count. By default, 3.
                  type: integer
                  format: int32
                  x-kubernetes-validations:
                    - rule: self >= 0 && self <= 10000
                      message: must be from 0 to 10000; leave it out for 3 restarts
                fatalExitCodes:
                  description: >-
                    If a rank exits with one of these codes, the job fails with no restart. A signal counts as 128
                    plus its number.
                  type: array
                  maxItems: 255
                  items:
                    type: integer
                    format: int32
                    x-kubernetes-validations:
                      - rule: self >= 1 && self <= 255
                        message: must be from 1 to 255; write a signal as 128 plus its number
                suspend:
                  description: >-
                    While true, the job runs no pods and holds no GPUs. It can be changed. By default, false.
                  type: boolean
                startTimeoutSeconds:
                  description: >-
                    How long a job keeps the pods that are scheduled while others are not, or pods that cannot start,
                    and how long started ranks wait for each other. Image pulls do not count. It can be changed,
                    but running pods keep the old value. By default, 600.
                  type: integer
                  format: int64
                  x-kubernetes-validations:
                    - rule: self >= 1 && self <= 1000000000
                      message: must be from 1 to 1000000000; leave it out for 600
                hangTimeoutSeconds:
                  description: >-
                    How long ranks wait for one that is missing from a collective. A change applies from the next
                    attempt, and under InPlace needs the job suspended. With the mode none it needs GPU ranks that
                    are watched. By default, the timeout of the script's process group.
                  type: integer
                  format: int64
                  x-kubernetes-validations:
                    - rule: self >= 1 && self <= 1000000000
                      message: must be from 1 to 1000000000; leave it out for the timeout of the process group
                stallTimeoutSeconds:
                  description: >-
                    The attempt fails when no collective has finished on any rank for this long, counted from the
                    attempt's first. A change applies from the next attempt, and under InPlace needs the job
                    suspended. With the mode none it needs GPU ranks that are watched. By default, never.
                  type: integer
                  format: int64
                  x-kubernetes-validations:
                    - rule: self >= 1 && self <= 1000000000
                      message: must be from 1 to 1000000000; leave it out for no limit
                finishTimeoutSeconds:
                  description: >-
                    How long the template's other containers, such as one that uploads results, may run on after the
                    job or an attempt has ended. The job finishes only once they have. It can be changed. By default,
                    they are stopped with the job.
                  type: integer
                  format: int64
                  x-kubernetes-validations:
                    - rule: self >= 1 && self <= 1000000000
                      message: must be from 1 to 1000000000; leave it out to stop the other containers with the job
                activeDeadlineSeconds:
                  description: >-
                    The job fails this long after status.startTime, even if it has restarts left. It can be changed.
                    By default, never.
                  type: integer
                  format: int64
                  x-kubernetes-validations:
                    - rule: self >= 1 && self <= 1000000000
                      message: must be from 1 to 1000000000; leave it out for no deadline
                ttlSecondsAfterFinished:
                  description: The job is deleted this long after it has finished. It can be changed. By default, never.
                  type: integer
                  format: int64
                  x-kubernetes-validations:
                    - rule: self >= 0 && self <= 1000000000
                      message: must be from 0 to 1000000000; leave it out to keep the job
            status:
              type: object
              # kstatus takes an object without this for ready, as a job is until the operator has seen it.
              default: {observedGeneration: 0}
              properties:
                observedGeneration:
                  description: The metadata.generation that this status is about. It is 0 until the operator has seen the job.
                  type: integer
                  format: int64
                phase:
                  description: >-
                    Pending until every pod has a node, Starting until every trainer has started, then Running.
                    Restarting from a failure until the job runs again.
                  type: string
                  enum: [Pending, Starting, Running, Restarting, Suspended, Succeeded, Failed]
                message:
                  description: Why the job waits, or the first cause of its failure.
                  type: string
                conditions:
                  description: >-
                    Running, Suspended, Succeeded, Complete (the same) and Failed, for kubectl wait. Reconciling and
                    Stalled, for Helm and Flux.
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status]
                    properties:
                      type: {type: string}
                      status: {type: string, enum: ["True", "False", Unknown]}
                      reason: {type: string}
                      message: {type: string}
                      lastTransitionTime: {type: string, format: date-time}
                defaults:
                  description: The chart's jobDefaults as they were when the job arrived. It keeps them to its end.
                  type: object
                  properties:
                    spec:
                      description: Part of a spec, which applies where the job's own sets nothing.
                      type: object
                      x-kubernetes-preserve-unknown-fields: true
                    fixed:
                      description: The fields that the job has from there, and that only change while it is suspended.
                      type: array
                      items: {type: string}
                worldSize:
                  description: The number of ranks at present.
                  type: integer
                  format: int32
                masterAddr:
                  description: The host of PyTorch's rendezvous, which the ranks get as MASTER_ADDR.
                  type: string
                masterPort:
                  description: The port of that rendezvous, which the ranks get as MASTER_PORT.
                  type: integer
                  format: int32
                startTime:
                  description: When the job was first seen, or last resumed.
                  type: string
                  format: date-time
                completionTime:
                  description: When the job succeeded or failed.
                  type: string
                  format: date-time
                attempt:
                  description: >-
                    The number of the current attempt, from 0. It rises when the job is restarted, suspended or
                    requeued.
                  type: integer
                  format: int32
                restarts:
                  description: How often a failure, a disruption or a change of size has restarted the job.
                  type: integer
                  format: int32
                restartsByCause:
                  description: The restarts, counted by their reason.
                  type: object
                  additionalProperties: {type: integer, format: int32}
                failures:
                  description: The failed attempts that count towards backoffLimit.
                  type: integer
                  format: int32
                lastFailure:
                  description: >-
                    The attempt, time, reason and message of the last attempt that failed. Pods that failed in it are kept
                    for their logs.
                  type: object
                  properties:
                    attempt: {type: integer, format: int32}
                    time: {type: string, format: date-time}
                    reason: {type: string}
                    message: {type: string}
                requeueCause:
                  description: Why the job was last requeued. It is cleared when the job runs.
                  type: string
                secretSerial:
                  description: How often the job's Secret has been deleted and replaced. The new one's name ends in it.
                  type: integer
                  format: int32
                kueue:
                  description: What the job carries from one of Kueue's workloads to the next.
                  type: object
                  properties:
                    deactivatedGeneration:
                      description: Kueue has deactivated the job, which stays suspended while it has this generation.
                      type: integer
                      format: int64
                    executedSeconds:
                      description: How much of the maximum execution time earlier pods have used.
                      type: integer
                      format: int64
                    admittedTime:
                      description: When the present pods were admitted, if there is a maximum execution time.
                      type: string
                      format: date-time
                partlyScheduledSince:
                  description: Since when only some of the job's pods have been scheduled.
                  type: string
                  format: date-time
                requeued:
                  description: >-
                    Whether the job has released its pods because only some were scheduled, and waits to try again.
                  type: boolean
                progress:
                  description: >-
                    What rank 0 has said with gradkeel.report(). While the job runs, it is written at intervals of 30 s
                    to 5 minutes.
                  type: object
                  properties:
                    step:
                      description: The steps that are done. It falls when a restart goes back to an earlier save.
                      type: integer
                      format: int64
                    total:
                      description: The step at which the training ends.
                      type: integer
                      format: int64
                    done:
                      description: The share that is done, such as 42%. Without a total, the step.
                      type: string
                    loss:
                      description: Rank 0's loss, to six digits. It is text, since it may be NaN or Inf.
                      type: string
                    secondsPerStep:
                      description: The mean of the last 15 minutes of training.
                      type: number
                    secondsLeft:
                      description: What the remaining steps take at that pace. Absent once the job has finished.
                      type: integer
                      format: int64
                    timeLeft:
                      description: The same as text, such as 2h15m.
                      type: string
                    updateTime:
                      description: When the operator stored these figures.
                      type: string
                      format: date-time
                queue:
                  description: A GPU job's place in the operator's line.
                  type: object
                  properties:
                    position:
                      description: Its place among the jobs that wait for GPUs, from 1. Absent while it does not wait.
                      type: integer
                    priority:
                      description: The value of its PriorityClass.
                      type: integer
                    sequence:
                      description: Orders jobs that were created in the same second.
                      type: integer
                      format: int64
                    preemptions:
                      description: How often it has given up all its pods for a job of higher priority.
                      type: integer
                    tooLarge:
                      description: Whether the cluster cannot hold it at its present size, beside what is not in the line.
                      type: boolean
                    refusedTime:
                      description: When it was last requeued although it had been admitted, unless it has run since.
                      type: string
                      format: date-time
                retryTime:
                  description: The next attempt starts no sooner than this.
                  type: string
                  format: date-time
                hostPorts:
                  description: With hostNetwork, the current attempt's ports, such as 24000-24002.
                  type: string
                succeededWorkers:
                  description: The workers whose pods have succeeded, such as 0-2,5. Deleting those pods does no harm.
                  type: string
                ranks:
                  description: >-
                    The rank, pod, node, gpu (its index in nvidia-smi) and uuid of the first 256 ranks, where known.
                  type: array
                  maxItems: 256
                  items:
                    type: object
                    required: [rank]
                    properties:
                      rank: {type: integer, format: int32}
                      pod: {type: string}
                      node: {type: string}
                      gpu: {type: integer, format: int32}
                      uuid: {type: string}
                badNodes:
                  description: With InPlace, the nodes and GPUs that the job's later pods avoid.
                  type: object
                  properties:
                    avoided:
                      description: >-
                        The node, uuid (for one GPU), reason (Blamed or GpuUnhealthy) and message of each, up to 32.
                      type: array
                      maxItems: 32
                      items:
                        type: object
                        required: [node]
                        properties:
                          node: {type: string}
                          uuid: {type: string}
                          reason: {type: string, enum: [Blamed, GpuUnhealthy]}
                          message: {type: string}
                    recentBlame:
                      description: The node and uuid that each of the last 16 failures was blamed on, if any.
                      type: array
                      maxItems: 16
                      items:
                        type: object
                        properties:
                          node: {type: string}
                          uuid: {type: string}
                    lastAttempt:
                      description: The latest failed attempt that the sidecars have reported.
                      type: integer
                      format: int32
                pendingEnd:
                  description: >-
                    The phase, reason and message that the job will end with, and since when it has waited for its other
                    containers.
                  type: object
                  properties:
                    phase: {type: string}
                    reason: {type: string}
                    message: {type: string}
                    since: {type: string, format: date-time}
                suspendedSpecHash:
                  description: While the job is suspended, a hash by which the operator notices edits.
                  type: string
                dropsUnknownFields:
                  description: >-
                    Whether unknown fields of the template are dropped and not refused, since an earlier release began
                    the job.
                  type: boolean
                inPlace:
                  description: >-
                    Under InPlace, the operator's own record of the job's pods and of which of them are members. It may
                    change between releases.
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                gpuAssignment:
                  description: The GPUs that the job names, as the operator found them before it created any pod.
                  type: object
                  properties:
                    allocation:
                      description: How the cluster hands them out.
                      type: string
                      enum: [dra, devicePlugin, direct]
                    reserved:
                      description: Whether the job may have pods. Unless queue.tooLarge is set, it is admitted and its GPUs are reserved.
                      type: boolean
                    workers:
                      description: Each worker's node and GPUs.
                      type: array
                      items:
                        type: object
                        properties:
                          worker: {type: integer, format: int32}
                          node: {type: string}
                          gpus:
                            type: array
                            items:
                              type: object
                              properties:
                                index: {type: integer, format: int32}
                                uuid: {type: string}
# {{ end }}
